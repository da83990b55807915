"""The rest of a case."""

import functools
import json

import pandas as pd
import pytest
import torch
from helpers import make_log, read_table
from hypothesis import given
from hypothesis import strategies as st

import ppm_lightning
from ppm_lightning.inference.suffixes import compute_similarity

STEPS = st.lists(st.integers(-2, 3), max_size=6)


@functools.cache
def compute_distance(a, b):
    if not a or not b:
        return len(a) + len(b)
    paths = [
        compute_distance(a[1:], b) + 1,
        compute_distance(a, b[1:]) + 1,
        compute_distance(a[1:], b[1:]) + (a[0] != b[0]),
    ]
    return min(paths + ([compute_distance(a[2:], b[2:]) + 1] if len(a) > 1 and a[:2] == b[:2][::-1] else []))


@given(a=STEPS, b=STEPS)
def test_similarity_follows_its_definition(a, b):
    a_ended, b_ended = (*a, "end"), (*b, "end")
    assert compute_similarity(a, b) == 1 - compute_distance(a_ended, b_ended) / max(len(a_ended), len(b_ended))


@pytest.mark.slow
def test_a_suffix_remembers_the_start_and_leaves_a_loop(ppm):
    # Three in four turns of the loop are followed by another, however many went before.
    turns = torch.empty(400).geometric_(0.25, generator=torch.Generator().manual_seed(0)).int().tolist()
    paths = [["ab"[n % 2], *"l" * count, "yz"[n % 2]] for n, count in enumerate(turns)]
    make_log({n: [(step, n + m / 9) for m, step in enumerate(path)] for n, path in enumerate(paths)}).to_csv("log.csv")
    options = ["--data.batch_size=128", "--data.end_activities=[y,z]", "--refit=false"]
    run = ppm.fit(".", "--data.path=log.csv", *options, epochs=15)
    running = make_log({"one": [("a", 0)], "two": [("b", 0), ("l", 0.1)], "done": [("a", 0), ("l", 0.1), ("y", 0.2)]})
    rows = ppm_lightning.load(run).predict(running, suffix=True)
    assert rows["suffix"].str.fullmatch(r"(l > ){1,9}[yz]").tolist() == [True, True, False]
    assert rows["suffix"].str[-1:].tolist() == ["y", "z", ""]

    ppm("test", "--ckpt_path", run, "--suffix")
    scores, rows = json.loads((run / "metrics.json").read_text()), read_table(run / "test_predictions.csv")
    assert rows["true_suffix"][0] == " > ".join(paths[320][1:])
    pairs = [[(*text.split(" > "), "end") for text in pair] for pair in rows[["suffix", "true_suffix"]].to_numpy()]
    expected = pd.Series([1 - compute_distance(a, b) / max(len(a), len(b)) for a, b in pairs]).mean()
    assert scores["test/suffix/similarity"] == pytest.approx(expected)
    assert expected > scores["test/baseline/suffix/similarity"] + 0.2


def test_a_suffix_needs_the_next_activity(ppm, claims):
    run = ppm.fit(".", f"--data.path={claims}", "--model.tasks=[next_time]", epochs=1)
    assert "trained on next_activity" in ppm.run_and_expect_error("predict", "--ckpt_path", run, "--suffix")
