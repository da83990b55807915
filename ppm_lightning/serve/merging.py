"""Deciding whether an incoming event is new, a duplicate or a correction of a stored one."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from ppm_lightning.errors import UserError

EVENT_ID = "event_id"
MAX_SIMULTANEOUS_EVENTS = 1000
"""Matching is quadratic in the number of a case's events that have the same activity and time and no `event_id`."""
_IDENTITY_FIELDS = ("resource", EVENT_ID)


@dataclass(slots=True, eq=False)
class EventRecord:
    """An event as the store writes it.

    Attributes:
        values: The resource and the attributes, as text. Empty values are absent.
        number: The primary key of a stored event.
    """

    case_id: str
    activity: str
    unix_microseconds: int
    values: dict[str, str]
    number: int | None = None

    @property
    def key(self) -> tuple[str, str, int]:
        return self.case_id, self.activity, self.unix_microseconds


def group_events[Key](events: Iterable[EventRecord], get_key: Callable[[EventRecord], Key]) -> dict[Key, list]:
    groups = defaultdict(list)
    for event in events:
        groups[get_key(event)].append(event)
    return groups


def deduplicate_events(events: list[EventRecord]) -> list[EventRecord]:
    """Combine the events of one batch that have the same key, and the same `event_id` or no conflicting value."""
    combined: dict[EventRecord, dict[str, str]] = {}
    for group, _ in _iter_groups(events, []):
        distinct: list[EventRecord] = []
        for event in group:
            first = next((other for other in distinct if _is_duplicate(combined[other], event.values)), event)
            combined[first] = combined.get(first, {}) | event.values
            if first is event:
                distinct.append(event)
    if len(combined) == len(events):
        return events
    return [replace(event, values=combined[event]) for event in events if event in combined]


def match_events(incoming: list[EventRecord], stored: list[EventRecord]) -> dict[EventRecord, EventRecord]:
    """Map each incoming event to the stored event that it repeats or corrects, one to one. New events are absent.

    A pair has the same key, and no conflict in `resource` or `event_id`. Repeats are matched first, and each other
    event then matches the candidate with which it has the most values in common.
    """
    matches = {}
    for events, candidates in _iter_groups(incoming, stored):
        for is_match in (dict.__eq__, _is_subset, _has_same_identity):
            for event in events:
                if event in matches or not candidates:
                    continue
                if eligible := [other for other in candidates if is_match(event.values, other.values)]:
                    overlaps = [len(event.values.items() & other.values.items()) for other in eligible]
                    matches[event] = eligible[overlaps.index(max(overlaps))]
                    candidates.remove(matches[event])
    return matches


def compute_digests(events: list[EventRecord]) -> list[tuple[str, str]]:
    """Return two digests per event of a case: of its identity among the case's events, and of its values."""
    occurrences: Counter[tuple] = Counter()
    digests = []
    for event in events:
        identity = (*event.key, *map(event.values.get, _IDENTITY_FIELDS))
        occurrences[identity] += 1
        digests.append((_hash_json([identity, occurrences[identity]]), _hash_json(sorted(event.values.items()))))
    return digests


def _iter_groups(incoming: list[EventRecord], stored: list[EventRecord]) -> Iterator[tuple[list, list]]:
    """Yield the incoming and the stored events of each key, split by `event_id` if all of them have one."""
    stored_by_key = group_events(stored, lambda event: event.key)
    for key, events in group_events(incoming, lambda event: event.key).items():
        candidates = stored_by_key.get(key, [])
        pairs = [(events, candidates)]
        if all(EVENT_ID in event.values for event in events + candidates):
            by_id = [group_events(part, lambda event: event.values[EVENT_ID]) for part in (events, candidates)]
            pairs = [(part, by_id[1].get(event_id, [])) for event_id, part in by_id[0].items()]
        for pair in pairs:
            if (count := max(map(len, pair))) > MAX_SIMULTANEOUS_EVENTS:
                raise UserError(
                    f"Case {key[0]!r} has {count:,} events {key[1]!r} with the same timestamp; the limit is "
                    f"{MAX_SIMULTANEOUS_EVENTS:,} unless each has a different {EVENT_ID!r}."
                )
            yield pair


def _has_conflict(first: dict[str, str], second: dict[str, str], names: Iterable[str]) -> bool:
    return any(name in first and name in second and first[name] != second[name] for name in names)


def _has_same_identity(first: dict[str, str], second: dict[str, str]) -> bool:
    has_same_id = EVENT_ID in first and first[EVENT_ID] == second.get(EVENT_ID)
    return has_same_id or not _has_conflict(first, second, _IDENTITY_FIELDS)


def _is_duplicate(first: dict[str, str], second: dict[str, str]) -> bool:
    return not _has_conflict(first, second, [EVENT_ID] if EVENT_ID in first and EVENT_ID in second else first)


def _is_subset(first: dict[str, str], second: dict[str, str]) -> bool:
    return first.items() <= second.items()


def _hash_json(value: list) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=8).hexdigest()
