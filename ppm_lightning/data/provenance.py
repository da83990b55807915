"""`Provenance`: hashes of the log and the cases that a model was trained on."""

import hashlib
import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppm_lightning.data.options import DataOptions
from ppm_lightning.data.splits import Split
from ppm_lightning.logs import EventLog
from ppm_lightning.logs.attributes import find_attribute
from ppm_lightning.logs.matching import normalize_case_ids
from ppm_lightning.logs.text import factorize_text


@dataclass
class Provenance:
    """Prevents testing a model on its training cases, and resuming it on other cases.

    Attributes:
        log_checksum: A checksum of the latest training log's events.
        split_checksum: A checksum of that log's training and validation cases.
        case_hashes: A hash of each case id that was ever trained on or validated on. 007 and 7 have the same.
    """

    log_checksum: str
    split_checksum: str
    case_hashes: Tensor

    @classmethod
    def from_case_ids(cls, log_checksum: str, case_ids: pd.Index) -> "Provenance":
        hashes = _hash_case_ids(case_ids)
        return cls(log_checksum, hashlib.sha256(hashes.astype("<i8").tobytes()).hexdigest(), torch.tensor(hashes))

    @classmethod
    def from_split(cls, log: EventLog, split: Split, options: DataOptions) -> "Provenance":
        case_ids = split["train"].case_ids.append(split["validation"].case_ids)
        return cls.from_case_ids(compute_log_checksum(log, options), case_ids)

    def merge(self, previous: "Provenance") -> "Provenance":
        """Return the provenance after a warm start from a model with the `previous` one."""
        hashes = np.union1d(self.case_hashes.numpy(), previous.case_hashes.numpy())
        return Provenance(self.log_checksum, self.split_checksum, torch.tensor(hashes))

    def has_same_split(self, other: "Provenance") -> bool:
        return (self.log_checksum, self.split_checksum) == (other.log_checksum, other.split_checksum)

    def filter_new_cases(self, case_ids: pd.Index) -> pd.Index:
        return case_ids[~np.isin(_hash_case_ids(case_ids), self.case_hashes.numpy())]


def compute_log_checksum(log: EventLog, options: DataOptions) -> str:
    """A checksum of the columns that are used. It does not depend on the file or format that they came in."""
    names = [*(options.attributes or []), *(rule.reads for rule in options.rules)]
    names += filter(None, [options.split_column])
    attributes = [column for name in names if (column := find_attribute(log.attributes, name))]
    digest = hashlib.sha256(log.events["timestamp"].astype("int64").to_numpy("<i8").tobytes())
    for name in ["case_id", "activity", "resource", *attributes]:
        codes, texts = factorize_text(log.events[name])
        digest.update(codes.astype("<i8").tobytes() + json.dumps(texts).encode())
    return digest.hexdigest()


def _hash_case_ids(case_ids: pd.Index) -> np.ndarray:
    # hashlib's values are stable across library versions, which checkpoints need.
    digests = (hashlib.blake2b(case.encode(), digest_size=8).digest() for case in normalize_case_ids(case_ids).tolist())
    return np.frombuffer(b"".join(digests), "<i8")
