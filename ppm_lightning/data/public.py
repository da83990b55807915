"""A data module for each log in `logs/catalog.py`."""

from abc import ABC, abstractmethod
from typing import Any

from ppm_lightning.data.datamodule import EventLogDataModule
from ppm_lightning.logs.catalog import NAMED_LOGS, NamedLog


class NamedDataModule(EventLogDataModule, ABC):
    """A log of the catalog. With a `path`, that file is read with the log's default options."""

    @property
    @abstractmethod
    def named_log(self) -> NamedLog: ...

    def default_options(self) -> dict[str, Any]:
        return self.named_log.defaults

    def source(self) -> Any:
        return self.named_log.source() if self.path is None else self.path


class Demo(NamedDataModule):
    """Simulated insurance claims, some of them still open."""

    named_log = NAMED_LOGS["Demo"]


class Helpdesk(NamedDataModule):
    """Tickets at a software company's help desk."""

    named_log = NAMED_LOGS["Helpdesk"]


class P2P(NamedDataModule):
    """A purchase-to-pay process."""

    named_log = NAMED_LOGS["P2P"]


class Production(NamedDataModule):
    """Work orders in a machine shop."""

    named_log = NAMED_LOGS["Production"]


class Sepsis(NamedDataModule):
    """Hospital stays of patients with sepsis."""

    named_log = NAMED_LOGS["Sepsis"]


class BPIC12C(NamedDataModule):
    """Loan applications: the completions of the BPI Challenge 2012 log."""

    named_log = NAMED_LOGS["BPIC12C"]


class BPIC13I(NamedDataModule):
    """IT incidents. An activity is a status and its sub-status."""

    named_log = NAMED_LOGS["BPIC13I"]


class BPIC15_1(NamedDataModule):
    """Building permits in the first of five municipalities."""

    named_log = NAMED_LOGS["BPIC15_1"]


class BPIC20DD(NamedDataModule):
    """Domestic travel claims. The role is more informative than the two resources."""

    named_log = NAMED_LOGS["BPIC20DD"]


class BPIC20ID(NamedDataModule):
    """International travel claims. The role is more informative than the two resources."""

    named_log = NAMED_LOGS["BPIC20ID"]


class BPIC11(NamedDataModule):
    """Treatments in a hospital's gynaecology department."""

    named_log = NAMED_LOGS["BPIC11"]


class RoadTrafficFines(NamedDataModule):
    """The collection of road traffic fines."""

    named_log = NAMED_LOGS["RoadTrafficFines"]


class Review(NamedDataModule):
    """Simulated reviews of a journal's submissions."""

    named_log = NAMED_LOGS["Review"]
