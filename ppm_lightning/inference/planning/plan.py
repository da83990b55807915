"""What `ppm forecast` and `Model.forecast` compute from their options."""

from ppm_lightning.errors import UserError
from ppm_lightning.inference.deadlines import MAX_DEADLINE_DAYS
from ppm_lightning.inference.planning.forecast import Forecast, compute_forecast
from ppm_lightning.inference.planning.scenario import Scenario
from ppm_lightning.inference.planning.state import ProcessState
from ppm_lightning.inference.planning.what_if import Comparison, compare_scenario
from ppm_lightning.inference.sla_deadlines import resolve_sla
from ppm_lightning.logs.settings_file import SettingsSource
from ppm_lightning.sla import SlaSource


def compute_plan(
    state: ProcessState,
    weeks: int,
    interval: float,
    group_by: str | None,
    scenario: SettingsSource | None,
    deadline: float | None,
    sla: SlaSource | None,
) -> Forecast | Comparison:
    """Return the forecast, compared with `scenario` if there is one. Its cases are late by `deadline` or an SLA."""
    if scenario is None:
        if deadline is not None:
            raise UserError("In a forecast, `deadline` defines the late cases of a `scenario`. Set that too.")
        return compute_forecast(state, weeks, interval, group_by)
    if not (deadline is None or (isinstance(deadline, int | float) and 0 < deadline <= MAX_DEADLINE_DAYS)):
        raise UserError(f"In a forecast, `deadline` takes the days that a case may last; got {deadline!r}.")
    changes, limit = Scenario.load(scenario), resolve_sla(state.estimator.tasks, sla, deadline is not None) or deadline
    return compare_scenario(compute_forecast(state, weeks, interval, group_by), changes, limit)
