"""Where a case deviates from the modal path, on which each activity is followed by its most frequent successor."""

from dataclasses import dataclass

from ppm_lightning.tasks.losses import END

# Each detour costs a pass over its case.
_MAX_DETOURS = 4
_MAX_BYPASS_LENGTH = 8


@dataclass
class Detour:
    """An activity that happened off the modal path, or one on that path that was skipped.

    Attributes:
        activity: The activity's code.
        is_skipped: Whether the activity was skipped.
        count: The number of occurrences or skips.
        codes: The case's activity codes without this detour.
        sources: For each of `codes`, the index of the real event whose time and attributes it takes.
    """

    activity: int
    is_skipped: bool
    count: int
    codes: list[int]
    sources: list[int]


@dataclass
class _Bypass:
    """`modal_codes` replace the events from `start` up to, but excluding, `end`."""

    start: int
    end: int
    modal_codes: list[int]


def find_detours(path: tuple[int, ...], successors: list[int], frequencies: list[int]) -> list[Detour]:
    """Return the detours in a case's activity codes: at most `_MAX_DETOURS`, those with the rarest activities."""
    bypasses: dict[tuple[int, bool], list[_Bypass]] = {}
    for start in range(1, len(path)):
        is_in_vocabulary = path[start - 1] and path[start]
        if is_in_vocabulary and path[start] != successors[path[start - 1]]:
            bypass = _find_bypass(path, start, successors)
            is_skipped = bypass.end == start
            bypasses.setdefault((bypass.modal_codes[0] if is_skipped else path[start], is_skipped), []).append(bypass)
    rarest = sorted(bypasses, key=lambda key: frequencies[key[0]])[:_MAX_DETOURS]
    return [
        _build_detour(path, activity, is_skipped, bypasses[activity, is_skipped]) for activity, is_skipped in rarest
    ]


def _find_bypass(path: tuple[int, ...], start: int, successors: list[int]) -> _Bypass:
    """Return the modal path up to where the case rejoins it, or its first step if the case has not rejoined it."""
    modal_codes: list[int] = []
    code = path[start - 1]
    while len(modal_codes) < _MAX_BYPASS_LENGTH and (code := successors[code]) != END and code not in modal_codes:
        modal_codes.append(code)
    for end in range(start, len(path)):
        if path[end] in modal_codes:
            return _Bypass(start, end, modal_codes[: modal_codes.index(path[end])])
    has_looped_back = path[-1] == path[start - 1]
    is_last_step = code == END and len(modal_codes) == 1  # An open case has not reached that.
    steps = 0 if has_looped_back or is_last_step else 1
    return _Bypass(start, len(path), modal_codes[:steps])


def _build_detour(path: tuple[int, ...], activity: int, is_skipped: bool, bypasses: list[_Bypass]) -> Detour:
    codes: list[int] = []
    sources: list[int] = []
    position = 0
    for bypass in bypasses:
        if bypass.start >= position:  # Otherwise it lies within the previous one.
            codes += [*path[position : bypass.start], *bypass.modal_codes]
            replaced = range(bypass.end - len(bypass.modal_codes), bypass.end)
            sources += [*range(position, bypass.start), *(max(source, bypass.start) for source in replaced)]
            position = bypass.end
    codes, sources = [*codes, *path[position:]], [*sources, *range(position, len(path))]
    sources[-1] = len(path) - 1  # The wait so far counts from the real last event.
    return Detour(activity, is_skipped, len(bypasses) if is_skipped else path.count(activity), codes, sources)
