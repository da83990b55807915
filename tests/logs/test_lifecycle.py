import pytest
from helpers import get_traces, make_log

from ppm_lightning.errors import UserError
from ppm_lightning.logs import ReadOptions, read_log

STEPS = ["SCHEDULE", "Start", "suspend", "complete", "", "start", "start"]
LOG = make_log({"1": [("a", 0), ("a", 1), ("a", 2), ("a", 3), ("b", 4), ("c", 5)], "2": [("a", 6)]})


def test_a_start_and_its_completion_are_one_event_and_the_rest_is_counted():
    log = read_log(LOG.assign(lifecycle=STEPS))
    assert get_traces(log.events) == {"1": ["a", "b"]}
    assert log.events["timestamp"].tolist() == LOG["timestamp"][[3, 4]].tolist()
    assert log.eventless_cases == ["2"]
    counts = ["Dropped 2 other lifecycle steps", "Merged 1 start ", "Dropped 2 starts", "Not counted: 1 case "]
    assert [note[: len(words)] for note, words in zip(log.notes, counts, strict=True)] == counts


@pytest.mark.parametrize(
    ("mode", "first_case"),
    [
        ("apart", ["a+start", "a+complete", "b+complete", "c+start"]),
        ("all", ["a+schedule", "a+start", "a+suspend", "a+complete", "b+complete", "c+start"]),
    ],
)
def test_steps_can_be_kept_apart(mode, first_case):
    log = read_log(LOG.assign(lifecycle=STEPS), ReadOptions(lifecycle=mode))
    assert get_traces(log.events) == {"1": first_case, "2": ["a+start"]}


@pytest.mark.parametrize("steps", [["In Progress", *STEPS[1:]], ["start"] * 7])
def test_a_lifecycle_with_other_labels_loses_no_events(steps):
    assert get_traces(read_log(LOG.assign(lifecycle=steps)).events) == get_traces(LOG)


def make_lifecycle_log(name, *rows):
    """Build a one-case log from "activity step" strings, a day apart, with the steps in the column `name`."""
    activities, steps = zip(*(row.partition(" ")[::2] for row in rows), strict=True)
    return make_log({"1": [(activity, day) for day, activity in enumerate(activities)]}).assign(**{name: steps})


@pytest.mark.parametrize("name", ["lifecycle", "Event Type", "Phase"])
@pytest.mark.parametrize("abort", ["abort_case", "ABORT_ACTIVITY", "ate_abort", "cancelled"])
@pytest.mark.parametrize("missing", ["", "NULL", "NA"])
def test_aborted_and_missing_steps_do_not_prevent_merging(name, abort, missing):
    log = make_lifecycle_log(name, f"a {missing}", "b start", "b complete", "c start", f"c {abort}")
    first = read_log(log)
    assert get_traces(first.events) == {"1": ["a", "b"]}
    assert read_log(log.tail(2), None, first.conventions).eventless_cases == ["1"]


@pytest.mark.parametrize("name", ["Event Type", "Transition", "Status"])
@pytest.mark.parametrize(
    "rows", [["a Start", "b", "c End"], ["a Begin", "b Intermediate", "c Finish"], ["a", "a Started", "a Suspended"]]
)
def test_a_column_without_paired_starts_is_an_attribute(name, rows):
    log = read_log(make_lifecycle_log(name, *rows))
    assert (len(log.events), log.attributes, log.notes) == (3, [name], [])


def test_a_lifecycle_name_that_contradicts_the_values_is_rejected():
    log = make_lifecycle_log("Lifecycle", "a start", "b start", "c end")
    with pytest.raises(UserError, match=r"`data\.lifecycle_column`"):
        read_log(log)
    assert [len(read_log(log, ReadOptions(lifecycle_column=name)).events) for name in ("none", "Lifecycle")] == [3, 1]
