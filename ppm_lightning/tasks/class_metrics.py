"""Classification metrics. Each function imports torchmetrics itself, since predicting does not need it."""

import torch
from torch import Tensor


def compute_multiclass_metrics(predicted: Tensor, target: Tensor, class_count: int) -> dict[str, Tensor]:
    """Return the accuracy and the macro F1. Each negative target is a distinct class that is never predicted."""
    from torchmetrics.functional.classification import multiclass_accuracy, multiclass_f1_score

    unseen_count = max(0, -int(target.min()))
    arguments = predicted.long() + unseen_count, target.long() + unseen_count, class_count + unseen_count
    return {
        "accuracy": multiclass_accuracy(*arguments, average="micro", validate_args=False),
        "macro_f1": multiclass_f1_score(*arguments, average="macro", validate_args=False),
    }


def compute_class_metrics(
    predicted: Tensor, probabilities: Tensor | None, target: Tensor, class_count: int
) -> dict[str, Tensor]:
    """Score the second of two classes, or else average over the classes that occur. The AUC uses only ranks."""
    from torchmetrics.functional.classification import multiclass_stat_scores

    labels = target.long().where(target >= 0, class_count)  # An unseen class is always a miss.
    counts = multiclass_stat_scores(predicted.long(), labels, class_count + 1, average=None, validate_args=False)
    true_positives, false_positives, _, _, support = counts.double().T
    scored = [1] if class_count == 2 else support.nonzero().flatten().tolist()
    scores = {
        "accuracy": true_positives.sum() / len(labels),
        "precision": (true_positives / (true_positives + false_positives)).nan_to_num()[scored].mean(),
        "recall": (true_positives / support).nan_to_num()[scored].mean(),
        "f1": (2 * true_positives / (support + true_positives + false_positives)).nan_to_num()[scored].mean(),
    }
    ranked = [index for index in scored if index < class_count and 0 < support[index] < len(labels)]
    if probabilities is not None and ranked:
        areas = [_compute_auc(probabilities[:, index], labels == index) for index in ranked]
        scores["roc_auc"] = torch.stack(areas).mean()
    return scores


def _compute_auc(scores: Tensor, is_positive: Tensor) -> Tensor:
    from torchmetrics.functional.classification import binary_auroc

    # torchmetrics applies a sigmoid to scores outside [0, 1], which can merge them. Ranks avoid that.
    ranks = scores.unique(return_inverse=True)[1].double()
    return binary_auroc(ranks / len(ranks), is_positive.long(), validate_args=False).double()
