"""All options of a data module."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from ppm_lightning.components import serialize_spec
from ppm_lightning.data.splits import SplitOptions
from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values
from ppm_lightning.logs import ReadOptions
from ppm_lightning.logs.rules import Declaration, Rule


@dataclass
class DataOptions(SplitOptions, ReadOptions):
    """How to read, split and batch a log.

    Args:
        attributes: Other columns to use as features. Name only those that are known when their event
            happens. By default none, and a public log's safe ones.
        batch_size: About how many events make a training batch, over all devices. By default it suits the
            size of the log and the device.
        end_activities: The activities that finish a case; "all" if every case is finished; "none" if every case
            is open; or "auto" to work it out. By default "auto", and "all" for the public logs.
        finished: The rule that a finished case meets, such as '{attribute: status, equals: Closed}'.
        outcome: The rule that gives a case its outcome, such as '{contains: Reject claim}'. In Python, also a
            function of a case's events.
        keep_decided: Also learn and score the outcome on prefixes that have already decided it.
        context: Use inter-case features. The checkpoint then stores the latest events.
    """

    attributes: list[str] | str | None = None
    batch_size: int | None = None
    end_activities: list[str | int] | str | None = None
    outcome: Declaration | None = None
    keep_decided: bool = False
    finished: Declaration | None = None
    context: bool = True

    def __post_init__(self) -> None:
        ReadOptions.__post_init__(self)
        SplitOptions.__post_init__(self)
        if self.outcome is not None and not callable(self.outcome):
            Rule.parse(self.outcome)
        if self.finished is not None:
            with report_as_finished_option():
                Rule.parse(self.finished)
        if self.batch_size is not None and self.batch_size < 1:
            raise UserError(f"`data.batch_size` must be at least 1; got {self.batch_size}.")
        if isinstance(self.attributes, str):
            self.attributes = [self.attributes]
        if isinstance(self.end_activities, str) and self.end_activities not in ("all", "none", "auto"):
            self.end_activities = [self.end_activities]
        if isinstance(self.end_activities, list):  # YAML reads an activity code as a number.
            self.end_activities = list(map(str, self.end_activities))

    @property
    def rule(self) -> Rule | None:
        """The outcome's rule, unless the outcome is a function."""
        return Rule.parse(self.outcome) if isinstance(self.outcome, dict) else None

    def with_changes(self, changes: dict[str, Any]) -> Self:
        names = [field.name for field in fields(self)]
        if unknown := changes.keys() - names:
            raise UserError(
                f"There is no data option {format_values(sorted(unknown))}. The options are {format_values(names, 40)}."
            )
        if changes.get("end_activities") is not None:  # It replaces a stored `finished` rule.
            changes = {"finished": None} | changes
        return replace(self, **changes) if changes else self

    @property
    def rules(self) -> list[Rule]:
        """The outcome's rule and the rule for finished cases, as far as they are given."""
        return [Rule.parse(rule) for rule in (self.outcome, self.finished) if isinstance(rule, dict)]

    def describe(self) -> dict[str, Any]:
        """Return the options as plain values. An outcome function is code, so it is omitted."""
        return serialize_spec(vars(self) | ({"outcome": None} if callable(self.outcome) else {}))


@contextmanager
def report_as_finished_option() -> Iterator[None]:
    """Rewrite a rule's errors, which name `data.outcome`, to name `data.finished`."""
    try:
        yield
    except UserError as error:
        raise UserError(str(error).replace("`data.outcome`", "`data.finished`")) from None
