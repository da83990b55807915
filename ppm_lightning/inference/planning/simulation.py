"""Simulating the whole process: the model samples each case's events, and queues then delay them."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from ppm_lightning.data.case_status import CONTINUES_COLUMN
from ppm_lightning.errors import UserError
from ppm_lightning.inference.planning.arrivals import forecast_arrivals, sample_arrival_days
from ppm_lightning.inference.planning.capacity import estimate_capacities, get_server_names
from ppm_lightning.inference.planning.futures import Prefixes
from ppm_lightning.inference.planning.queues import run_queues
from ppm_lightning.inference.planning.resources import assign_resources, list_case_attributes
from ppm_lightning.inference.planning.scenario import Scenario
from ppm_lightning.inference.planning.state import INCOMPLETE_LOG, WEEK_DAYS, ProcessState, check_weeks
from ppm_lightning.logs.settings_file import SettingsSource

MAX_EVENT_COUNT = 20_000_000
_MAX_REPLICATION_COUNT = 40
_ID_PREFIX = "simulated"


@dataclass(frozen=True)
class Simulation:
    """Sampled cases, which `run` times with the scenario or without it. Both runs share their random numbers.

    Attributes:
        capacities: From `estimate_capacities`.
        events: From `Prefixes.sample_events`, up to each case's end. It also has the event's `resource` and `server`,
            the case's `replication`, and the `min_arrival_factor` above which the case exists.
    """

    state: ProcessState
    scenario: Scenario
    capacities: pd.DataFrame
    events: pd.DataFrame
    replication_count: int

    @classmethod
    def sample(cls, state: ProcessState, weeks: int, scenario: Scenario, seed: int, event_budget: int = 0) -> Self:
        """Sample as many independent replications as fit into `event_budget`, and at least one."""
        check_weeks(weeks)
        if not state.can_roll_out:
            raise UserError("A simulation needs a model that was trained on next_activity and next_time.")
        if not state.is_complete:
            raise UserError(INCOMPLETE_LOG)
        rng, capacities = np.random.default_rng(seed), estimate_capacities(state)
        scenario = scenario.match_names(state.preprocessor.encoder.activities, capacities.index)
        max_factor = max(scenario.arrival_factor, 1)
        rates = forecast_arrivals(state, weeks) * max_factor
        event_count = (rates.sum() + state.open_probability.sum()) * state.timeline.lengths.mean()
        if event_count > MAX_EVENT_COUNT:
            raise UserError(
                f"The simulation would have about {event_count:,.0f} events, past the limit of {MAX_EVENT_COUNT:,}. "
                "Choose fewer `weeks`."
            )
        count = int(np.clip(event_budget // max(event_count, 1), 1, _MAX_REPLICATION_COUNT))

        replications, cases = np.nonzero(rng.random((count, state.timeline.case_count)) < state.open_probability)
        arrival_days = sample_arrival_days(state, rates * count, rng)
        events = Prefixes.sample(state, cases, arrival_days, rng).sample_events(rng)
        replications = np.append(replications, rng.integers(count, size=len(arrival_days)))
        min_factors = np.append(np.full(len(cases), -1), rng.uniform(0, max_factor, len(arrival_days)))
        events = events.assign(
            resource=assign_resources(state, events, rng),
            replication=replications[events["sample"]],
            min_arrival_factor=min_factors[events["sample"]],
        )
        events["server"] = get_server_names(events["resource"].array, events["activity"].array)
        return cls(state, scenario, capacities, events, count)

    def get_capacities(self, scenario: Scenario) -> pd.Series:
        """Return the events per week that each resource can complete under `scenario`."""
        names = self.capacities.index
        per_week = pd.Series(scenario.capacity, dtype=float).reindex(names).fillna(self.capacities["per_week"])
        return per_week * pd.Series(scenario.capacity_factor, dtype=float).reindex(names, fill_value=1)

    def run(self, scenario: Scenario) -> pd.DataFrame:
        """Return the `events` that exist under `scenario`, with the `day` that it gives them."""
        events = self.events[self.events["min_arrival_factor"] < scenario.arrival_factor].reset_index(drop=True)
        clock, is_first, is_arrival = self.state.clock, ~events["sample"].duplicated(), events["is_arrival"]
        days = events["day"].to_numpy()
        times = clock.without_holidays().to_working_days(days)  # The model samples waits without holidays.
        waits = np.where(is_first, times, np.diff(times, prepend=0)).clip(min=0)

        # Row 0 is an unlimited server, for arrivals and for resources without an estimate.
        table = self.capacities.assign(interval=WEEK_DAYS / self.get_capacities(scenario))
        servers = np.where(is_arrival, 0, table.index.get_indexer(events["server"]) + 1)
        names = ["interval", "burst_days", "queue_fraction", "typical_wait"]
        intervals, bursts, queue_fractions, typical_waits = np.pad(table[names].to_numpy(float), ((1, 0), (0, 0))).T
        # The sampled waits include the queueing of the past, which the simulated queue replaces.
        waits -= queue_fractions[servers] * np.minimum(waits, typical_waits[servers])
        waits *= events["activity"].map(scenario.wait_factor).fillna(1).to_numpy(float)
        waits[is_arrival] = clock.to_working_days(days[is_arrival])

        servers += events["replication"].to_numpy() * len(intervals)
        limits = (np.tile(values, self.replication_count) for values in (intervals, bursts))
        return events.assign(day=clock.to_days(run_queues(waits, is_first.to_numpy(), servers, *limits)))

    def to_log(self, events: pd.DataFrame) -> pd.DataFrame:
        """Convert the result of `run` to the columns of the state's log. Attributes of single events are empty."""
        state, cases, is_new = self.state, events["case"].to_numpy(), events["is_new"]
        timeline, source = state.timeline, state.log.events
        numbers = pd.Series(events["is_arrival"].cumsum() + _find_last_number(source["case_id"]), dtype=str)
        log = pd.DataFrame(
            {
                "case_id": (f"{_ID_PREFIX}-" + numbers).where(is_new, timeline.case_id[timeline.starts[cases]]),
                "activity": events["activity"],
                "timestamp": state.to_timestamps(events["day"].to_numpy()),
                "resource": events["resource"],
            }
        )
        case_attributes = list_case_attributes(state)
        for name in state.log.attributes:
            rows = timeline.last_rows[cases] if name in case_attributes else np.full(len(log), -1)
            log[name] = source[name].array.take(rows, allow_fill=True)
        return log.drop(columns=CONTINUES_COLUMN, errors="ignore")


def simulate_log(state: ProcessState, weeks: int, scenario: SettingsSource | None, seed: int) -> pd.DataFrame:
    """Return the events of one possible future, from now until `weeks` weeks later."""
    if not (isinstance(seed, int | np.integer) and seed >= 0):
        raise UserError(f"`seed` takes an integer from 0; got {seed}.")
    simulation = Simulation.sample(state, weeks, Scenario.load(scenario), seed)
    events = simulation.run(simulation.scenario)
    return simulation.to_log(events[events["day"] <= WEEK_DAYS * weeks].reset_index(drop=True))


def _find_last_number(case_ids: pd.Series) -> int:
    """Return the highest number of a simulated case in the log, so that new ids are unique."""
    simulated_ids = case_ids[case_ids.str.startswith(_ID_PREFIX)].unique()
    matches = (re.fullmatch(rf"{_ID_PREFIX}-(\d{{1,15}})", case_id) for case_id in simulated_ids)
    return max((int(match[1]) for match in matches if match), default=0)
