"""Normalising a later export's values to the training log's, and validating that they match."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ppm_lightning.data.encoder import Encoder
from ppm_lightning.data.timeline import PREFIX
from ppm_lightning.logs import EventLog
from ppm_lightning.logs.attributes import convert_numbers, find_attribute, require_features
from ppm_lightning.logs.conventions import Conventions
from ppm_lightning.logs.matching import match_values, require_known_activities, require_known_values
from ppm_lightning.logs.text import TEXT, factorize_text


def normalize_values(events: pd.DataFrame, conventions: Conventions, encoder: Encoder | None) -> pd.DataFrame:
    """Parse numbers by the training log's decimal marks, and spell labels as in the vocabularies."""
    if conventions.decimal_marks:
        events = convert_numbers(EventLog(events, conventions=conventions), conventions.decimal_marks).events
    for name, column in _find_categorical_columns(events, encoder).items() if encoder else ():
        codes, texts = factorize_text(events[column])
        if encoder and not encoder.has_values(name, texts[:-1]):
            matched = match_values(texts[:-1], encoder.vocabularies[name])
            if matched != texts[:-1]:
                events = events.assign(**{column: pd.array([*matched, ""], TEXT)[codes]})
    return events


def validate_features(log: EventLog, encoder: Encoder, unknown_fractions: dict[str, float]) -> None:
    """Raise if `log` lacks a feature, or if too many of its values are outside the vocabularies."""
    require_features(log, [*["resource"] * any(encoder.vocabularies["resource"]), *encoder.attributes])
    events = log.events
    for name, column in _find_categorical_columns(events, encoder).items():
        vocabulary = encoder.vocabularies[name]
        if name == "activity":
            require_known_activities(events, vocabulary)
        else:
            require_known_values(events[column], events["case_id"], vocabulary, unknown_fractions.get(name, 1))


def compute_unknown_fractions(timeline: pd.DataFrame, encoder: Encoder) -> dict[str, float]:
    """Return for each categorical feature the fraction of its training values that are not in its vocabulary."""
    fractions = {}
    for name in encoder.vocabularies:
        filled = timeline[name][timeline[name] != ""]
        fractions[name] = float(np.mean(~filled.isin(encoder.vocabularies[name]))) if len(filled) else 1.0
    return fractions


def strip_number_formats(conventions: Conventions) -> Conventions:
    """A log's checksum covers its cells as written, so reading must leave number conversion to `normalize_values`."""
    return replace(conventions, decimal_marks={}, missing_words={})


def _find_categorical_columns(events: pd.DataFrame, encoder: Encoder) -> dict[str, str]:
    """Map each vocabulary's name to its column in `events`."""
    attributes = EventLog(events).attributes
    columns = {
        name: find_attribute(attributes, name.removeprefix(PREFIX)) if name.startswith(PREFIX) else name
        for name in encoder.vocabularies
    }
    return {name: column for name, column in columns.items() if column}
