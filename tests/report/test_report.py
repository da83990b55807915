import math
import re
import shutil
from pathlib import Path

import optuna
import pandas as pd
import pytest
from helpers import read_table, run_subprocess, write_file

from ppm_lightning.logs.demo import demo_log
from ppm_lightning.report.figures import shorten_labels
from ppm_lightning.report.statistics import compute_signed_rank_tests, rank_methods
from ppm_lightning.study.trial_config import TrialConfig

HOSTILE = r"<script>$x^2$ & 50%_\input{x}"
BOTH = "next_activity+remaining_time"


def store_trials(trials, log=HOSTILE):
    """Write a study database from (tasks, method, learning rate, seed, validation loss, accuracy, MAE) tuples."""
    optuna.create_study(storage="sqlite:///made.db", study_name="study", load_if_exists=True)
    study = optuna.create_study(storage="sqlite:///made.db", study_name=f"study/{log}")
    for tasks, method, rate, seed, loss, accuracy, error in trials:
        scores = {"val/loss": loss, "test/next_activity/accuracy": accuracy, "test/remaining_time/mae_days": error}
        report = {"scores": {name: score for name, score in scores.items() if score is not None}}
        report |= {"epochs": 2, "train_seconds": 1.0, "history": {}, "by_length": {"remaining_time": [[1, 0.5, 3]]}}
        attributes = {"point": vars(TrialConfig(log, "CNN", tasks, method, rate, seed)), "report": report}
        study.add_trial(optuna.trial.create_trial(value=loss, user_attrs=attributes))


def test_selection_and_delta_m_match_hand_worked_values(ppm):
    store_trials(
        [
            ("next_activity", "EW", 0.1, 1, 1.0, 0.7, None),
            ("next_activity", "EW", 0.1, 2, 1.0, 0.9, None),
            # The best single seed and the best test score, but not the best mean validation loss.
            ("next_activity", "EW", 0.2, 1, 0.5, 1.0, None),
            ("next_activity", "EW", 0.2, 2, 1.6, 1.0, None),
            ("remaining_time", "EW", 0.1, 1, 2.0, None, 10.0),
            ("remaining_time", "EW", 0.1, 2, 2.0, None, 10.0),
            # Its other seed diverged.
            ("remaining_time", "EW", 0.2, 1, 0.1, None, 1.0),
            (BOTH, "EW", 0.1, 1, 3.0, 0.88, 10.0),
            (BOTH, "EW", 0.1, 2, 3.0, 0.88, 14.0),
            (BOTH, "UW", 0.1, 1, 3.0, 0.76, 8.0),
            (BOTH, "UW", 0.1, 2, 3.0, 0.76, 8.0),
        ]
    )
    ppm("report", "out", "--storage=sqlite:///made.db")
    results = read_table("out/results.csv").set_index(["tasks", "mto"])
    assert results["learning_rate"].tolist() == [0.1] * 4
    assert results["delta_m"].dropna().to_dict() == pytest.approx(
        {(BOTH, "EW"): (-10 + 20) / 2, (BOTH, "UW"): (5 - 20) / 2}
    )

    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "12.000\xa0±\xa02.828" in page
    assert "<script" not in page and "&lt;script&gt;" in page
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}
    latex = Path("out/tables/delta_m_by_log.tex").read_text(encoding="utf-8")
    assert (
        r"\textless{}script\textgreater{}\$x\textasciicircum{}2\$ \& 50\%\_\textbackslash{}input\{x\} & -1.2 & "
        in latex
    )
    assert read_table("out/tables/delta_m_by_log.csv")["Negative transfer (%)"].tolist() == [50]
    assert "<h1>CNN with EW and UW on &lt;script" in page and "Too few settings to tell" in page

    # Higher is better for accuracy, and lower for an error.
    accuracy, error = (Path(f"out/tables/paper_{task}.tex").read_text(encoding="utf-8") for task in BOTH.split("+"))
    assert "\\toprule\nLog & Single-task & EW & UW \\\\\n\\midrule" in accuracy
    assert r"& 0.800~$\pm$~0.141 & \textbf{0.880~$\pm$~0.000} & 0.760~$\pm$~0.000 \\" in accuracy
    assert r"& 10.000~$\pm$~0.000 & 12.000~$\pm$~2.828 & \textbf{8.000~$\pm$~0.000} \\" in error
    if shutil.which("pdflatex"):
        tables = "".join(f"\\input{{{path}}}\n\n" for path in Path("out/tables").glob("*.tex"))
        write_file(
            "paper.tex", rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{tables}\end{{document}}"
        )
        run_subprocess("pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex")


def test_wilcoxon_with_holms_correction():
    # Of the 64 ways to sign six ranks, 1 has no positive rank, and 3 have positive ranks that sum to at most 2.
    tests = compute_signed_rank_tests(
        pd.DataFrame({"a": [-1, -2, -3, -4, -5, -6], "b": [-1, 2, -3, -4, -5, -6], "c": 0})
    )
    assert tests["p"].tolist() == pytest.approx([2 / 64, 6 / 64, 1])
    assert tests["p (Holm)"].tolist() == pytest.approx([3 * 2 / 64, 2 * 6 / 64, 1])


def test_friedman_and_nemenyi():
    ranking = rank_methods(
        pd.DataFrame([[1, 2, 3], [10, 20, 30], [5, 7, 6], [0, -1, 9], [1, None, 2]], columns=list("abc"))
    )
    assert ranking.mean_ranks.to_dict() == {"a": 1.25, "b": 2, "c": 2.75}
    # χ² = 12·4/(3·4) · (1.25² + 2² + 2.75² - 12) = 4.5, and with two degrees of freedom p = exp(-χ²/2).
    assert ranking.p == pytest.approx(math.exp(-2.25))
    assert ranking.critical_difference == pytest.approx(2.343 * math.sqrt(3 * 4 / (6 * 4)), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("logs", "equal", "other", "advice"),
    [
        (8, 0, 0, "Use one multi-task model with EW: no method is significantly better"),
        (7, 0, -20, "Use one multi-task model with UW: it is significantly better than equal weights, and it beats"),
        (8, 20, 30, "Use single-task models"),
        # Six wins in six give p = 2/64, which Holm's correction for two methods doubles.
        (6, -20, -40, "Too few settings to tell"),
    ],
)
def test_the_advice_follows_the_evidence(ppm, logs, equal, other, advice):
    singles = [("next_activity", "EW", 0.1, 1, 1.0, 0.5, None), ("remaining_time", "EW", 0.1, 1, 1.0, None, 50.0)]
    for log in range(1, logs + 1):
        deltas = {"EW": equal + (-1) ** log * log, "UW": other - (-1) ** log * log / 2}
        store_trials(
            singles + [(BOTH, method, 0.1, 1, 1.0, 0.5, 50.0 + delta) for method, delta in deltas.items()], str(log)
        )
    ppm("report", "out", "--storage=sqlite:///made.db")
    assert f"<p class=lead>{advice}" in Path("out/report.html").read_text(encoding="utf-8")


def test_a_study_that_has_only_its_baselines_yet_is_reported(ppm):
    store_trials([("remaining_time", "baseline", None, 0, 3.0, None, 10.0)])
    ppm("report", "out", "--storage=sqlite:///made.db")
    assert read_table("out/tables/paper_remaining_time.csv")["CNN"].tolist() == [10]


def test_a_shortened_label_keeps_its_distinguishing_word():
    labels = [f"Declaration {verb} by BUDGET OWNER of the unit" for verb in ("APPROVED", "REJECTED")] + ["Pay"]
    assert shorten_labels(labels) == ["Declaration APPROVED by BUDGET …", "Declaration REJECTED by BUDGET …", "Pay"]
    assert shorten_labels(["x" * 20 + "y" * 20]) == ["x" * 15 + "…" + "y" * 16]


@pytest.mark.slow
def test_the_report_on_a_run(ppm):
    demo_log(80).replace({"Check documents": HOSTILE, "Pay claim": "=PAY()", "Close claim": "NA"}).to_csv(
        "log.csv", index=False
    )
    run = ppm.fit(".", "--data.path=log.csv")
    ppm("report", run)
    assert "has not been tested" in (run / "report.html").read_text(encoding="utf-8")
    ppm("test", "--ckpt_path", run)
    ppm("report", run)
    page = (run / "report.html").read_text(encoding="utf-8")
    assert page.count("<img") == 5 and "<script" not in page and "<td>=PAY()</td>" in page
    assert page.index("Confusion matrix") < page.index("Learning curves") < page.index("Task balance")
    by_activity = read_table(run / "tables" / "accuracy_by_activity.csv").set_index("Next activity")
    truth = read_table(run / "test_predictions.csv")["true_next_activity"]
    assert by_activity["Prefixes"].to_dict() == truth.value_counts().to_dict()
    assert {"'=PAY()", "NA"} <= set(by_activity.index)


def test_a_directory_without_results_raises_an_error(ppm):
    assert "no run and no study" in ppm.run_and_expect_error("report", ".")
