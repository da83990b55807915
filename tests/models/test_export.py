"""`ppm export` against onnxruntime, and `Model.embed`."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import write_file
from manual import read_example, run_example

import ppm_lightning
from ppm_lightning.components import get_builtin_subclasses
from ppm_lightning.data import CaseDataset
from ppm_lightning.errors import UserError
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.models import Backbone
from ppm_lightning.models.estimator import NetworkEstimator
from ppm_lightning.models.export import encode_inputs

LOG = demo_log(70).assign(cost=lambda log: (log.index % 7).where(log.index % 3 == 0))
ONE_EPOCH = {"trainer": {"max_epochs": 1, "precision": "32-true"}, "refit": False}
OPTIONS = {
    **{name: {"model.backbone": name, "data.attributes": ["cost"]} for name in get_builtin_subclasses(Backbone)},
    "ensemble": {"ensemble_size": 2, "model.sharing": "MMoE", "model.backbone": "CNN", "model.backbone.layers": 1}
    | {"model.distributions": False, "data.context": False},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONS)
def test_onnxruntime_matches_the_module_at_other_shapes(name):
    # Above 256 rows, the embedding uses another operator.
    log = LOG.assign(resource=LOG.index.astype(str)) if name == "CNN" else LOG
    model = ppm_lightning.fit(log, **OPTIONS[name], **ONE_EPOCH)
    model.export("model.onnx")
    session, preprocessor = onnxruntime.InferenceSession("model.onnx"), model.predictor.preprocessor
    for cases in (log.head(1), log.head(2), log.head(150), log.head(45).assign(case_id="long")):
        dataset = CaseDataset(preprocessor.transform(cases), preprocessor)
        batch = dataset.collate(range(len(dataset)))
        with torch.no_grad():
            expected = model.predictor.network(batch.codes, batch.numbers, batch.context)
        outputs = session.run(list(expected), encode_inputs(preprocessor, cases))
        for actual, values in zip(outputs, expected.values(), strict=True):
            np.testing.assert_allclose(actual, values.unflatten(0, batch.codes.shape[:2]), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_the_manuals_export_and_the_description_of_the_encoding(ppm, trained):
    shutil.copytree(trained, "lightning_logs/version_0")
    assert "from refit.ckpt" in run_example(ppm, "export.md", "export.sh")
    names = runpy.run_path(write_file("run_onnx.py", read_example("export.md", "run_onnx.py")))
    log = demo_log(200)
    assert names["next_activities"] == ["Check documents"] * 200

    description, case = json.loads(Path("model.json").read_text(encoding="utf-8")), log.head(2)
    times = case["timestamp"].dt.tz_localize(description["timezone"])
    days = (times - times.iloc[0]) / pd.Timedelta(days=1)
    features = case.assign(weekday=times.dt.day_name(), elapsed=np.log1p(days), gap=np.log1p(days))
    features["hour"] = (times - times.dt.normalize()) / pd.Timedelta(hours=1)
    codes = [features[entry["name"]].map(entry["values"].index) for entry in description["codes"]]
    numbers = [(features[entry["name"]] - entry["mean"]) / entry["deviation"] for entry in description["numbers"]]
    inputs = encode_inputs(names["preprocessor"], case)
    np.testing.assert_array_equal(inputs["codes"][0], np.transpose(codes))
    np.testing.assert_allclose(inputs["numbers"][0], np.transpose(numbers), atol=1e-4)
    (probabilities,) = onnxruntime.InferenceSession("model.onnx").run(["remaining_time_probabilities"], inputs)
    predictor = ppm_lightning.load(trained).predictor
    estimator = NetworkEstimator(predictor.network, predictor.preprocessor.encoder, predictor.tasks)
    histogram = estimator.predict_distributions(predictor.preprocessor.transform(case), np.arange(2))["remaining_time"]
    expected = [histogram.cdf(days) for days in description["outputs"]["remaining_time"]["bin_edges_days"][1:-1]]
    np.testing.assert_allclose(probabilities[0].cumsum(1)[:, :-1], np.transpose(expected), atol=1e-4)
    assert "must end in .onnx" in ppm.run_and_expect_error("export", "--ckpt_path", trained, "--output=model.json")


@pytest.mark.slow
def test_a_backbone_that_fixes_the_shape_is_rejected():
    class FixedShape(Backbone):
        def __init__(self):
            super().__init__(8, 8)

        def forward(self, events):
            return events.reshape(len(events), -1, 8)

    model = ppm_lightning.fit(LOG, model={"backbone": FixedShape()}, **ONE_EPOCH)
    with pytest.raises(UserError, match="shape"):
        model.export("model.onnx")
    assert not list(Path().glob("model.*"))


def test_embeddings_are_the_heads_input_at_each_cases_last_event(trained):
    shutil.copytree(trained, "lightning_logs/version_0")
    names = runpy.run_path(write_file("embed.py", read_example("export.md", "embed.py")))
    model, vectors, log = names["model"], names["vectors"], demo_log(200)
    export = log[log["timestamp"] <= "2024-02-01"]
    assert list(vectors.index) == list(export["case_id"].unique()) and 5 < len(vectors) < 200

    captured = []
    model.predictor.network.heads["next_activity"].register_forward_pre_hook(lambda _, inputs: captured.extend(inputs))
    timeline = model.predictor.preprocessor.transform(export)
    model.predictor.estimator.predict_distributions(timeline, timeline.last_rows)
    np.testing.assert_allclose(vectors.loc[timeline.case_id[timeline.starts]], captured[0], atol=1e-5)
