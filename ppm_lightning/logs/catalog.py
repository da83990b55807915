"""The demo log and the public logs, with their sources and default options."""

from dataclasses import dataclass, field
from typing import Any

from ppm_lightning.logs.demo import demo_log
from ppm_lightning.logs.download import Publication

_BASE_URL = "https://data.4tu.nl/file/"
_FINISHED = {"end_activities": "all"}  # The literature treats every case of the public logs as finished.


@dataclass
class NamedLog:
    """A log that can be selected by name.

    Attributes:
        description: The process that it records.
        publication: Its source; None for the simulated demo log.
        defaults: Its default `data` options.
    """

    description: str
    publication: Publication | None = None
    defaults: dict[str, Any] = field(default_factory=dict)

    def source(self) -> Any:
        """Return the source for `read_log`. A public log is downloaded if it is not in `PPM_DATA_DIR`."""
        return self.publication.fetch() if self.publication else demo_log()


def _format_citation(author: str, uuid: str, licence: str = "4TU General Terms of Use") -> str:
    return f"{author}, 4TU.ResearchData, https://doi.org/10.4121/uuid:{uuid} ({licence})."


NAMED_LOGS = {
    "Demo": NamedLog(
        "Simulated insurance claims, some of them still open.", None, {"outcome": {"contains": "Reject claim"}}
    ),
    "Helpdesk": NamedLog(
        "Tickets at a software company's help desk.",
        Publication(
            "Helpdesk.csv.gz",
            _format_citation("M. Polato, 2017", "0c60edf1-6f83-4e75-9367-4c63b3e9d5bb"),
            _BASE_URL + "94ee26c8-78f6-4387-b32b-f028f2103a2c/697ff9af-fca0-4363-bd84-e81735d27e9f",
            "31024fa6da0a35578643d50f2bea6e90d5ce97628b64851e271b521f005eef1c",
        ),
        {
            **_FINISHED,
            "attributes": [
                "seriousness_2",
                "customer",
                "product",
                "responsible_section",
                "service_level",
                "service_type",
                "support_section",
                "workgroup",
            ],
        },
    ),
    "P2P": NamedLog(
        "A purchase-to-pay process.",
        Publication(
            "P2P.csv.gz",
            "data/P2P.csv (gzip it) in https://github.com/lukaskirchdorfer/MTL4PPM; no licence is stated.",
        ),
        _FINISHED,
    ),
    "Production": NamedLog(
        "Work orders in a machine shop.",
        Publication(
            "Production.csv.gz",
            _format_citation("D. Levy, 2014", "68726926-5ac5-4fab-b873-ee76ea412399"),
            _BASE_URL + "67d71073-7ece-4455-9840-9d48ee480160/68a909ed-ea0c-4e30-841a-4bce336e8e8c",
            "ef2477450926aa650e83a038cc81578a048a31ee22dfb858b5eab2a7883a21e6",
        ),
        {
            **_FINISHED,
            "attributes": [
                "Work Order  Qty",
                "Part Desc.",
                "Worker ID",
                "Report Type",
                "Qty Completed",
                "Qty Rejected",
                "Qty for MRB",
                "Rework",
            ],
            "outcome": {"attribute": "Qty Rejected", "aggregate": "sum", "above": 3},
        },
    ),
    "Sepsis": NamedLog(
        "Hospital stays of patients with sepsis.",
        Publication(
            "Sepsis.xes.gz",
            _format_citation("F. Mannhardt", "915d2bfb-7e84-49ad-a286-dc35f063a460"),
            _BASE_URL + "33632f3c-5c48-40cf-8d8f-2db57f5a6ce7/643dccf2-985a-459e-835c-a82bce1c0339",
            "b501d2063678b9471e3cb1be04d961f924ae5be6ecc8154701bb57a24c7ae0ab",
        ),
        {
            **_FINISHED,
            "attributes": [
                "Age",
                "Diagnose",
                "Leucocytes",
                "CRP",
                "LacticAcid",
                "InfectionSuspected",
                "SIRSCriteria2OrMore",
                "DisfuncOrg",
                "Hypotensie",
                "Hypoxie",
                "Oligurie",
                "Infusion",
            ],
        },
    ),
    "BPIC12C": NamedLog(
        "Loan applications: the completions of the BPI Challenge 2012 log.",
        Publication(
            "BPIC12.xes.gz",
            _format_citation("B. van Dongen, 2012", "3926db30-f712-4394-aebc-75976070e91f"),
            _BASE_URL + "533f66a4-8911-4ac7-8612-1235d65d1f37/3276db7f-8bee-4f2b-88ee-92dbffb5a893",
            "d13660dedf2269e32dfb7ec2228d7cb3c9665e0a4c54edf7bd18f1fad6f12232",
        ),
        {**_FINISHED, "end_month": "2012-02", "max_duration_days": 32.28, "attributes": ["case:AMOUNT_REQ"]},
    ),
    "BPIC13I": NamedLog(
        "IT incidents. An activity is a status and its sub-status.",
        Publication(
            "BPIC13_incidents.xes.gz",
            _format_citation("W. Steeman, 2013", "500573e6-accc-4b0c-9576-aa5468b10cee"),
            _BASE_URL + "0fc5c579-e544-4fab-9143-fab1f5192432/aa51ffbb-25fd-4b5a-b0b8-9aba659b7e8c",
            "240a370cfca2a8b5def0ef722672f469c01812a554f000e602bc9a5bcbc2314e",
        ),
        {
            **_FINISHED,
            "activity_column": ["concept:name", "lifecycle:transition"],
            "attributes": ["org:group", "org:role", "organization involved", "resource country", "impact", "product"],
            "outcome": {"attribute": "org:group", "matches": "3rd"},
        },
    ),
    "BPIC15_1": NamedLog(
        "Building permits in the first of five municipalities.",
        Publication(
            "BPIC15_1.xes.gz",
            _format_citation("B. van Dongen, 2015", "a0addfda-2044-4541-a450-fdcc9fe16d17"),
            _BASE_URL + "6f35269e-4ce7-4bc4-9abb-b3cea04cad00/2c8d5827-3e08-471d-98e2-6ffdec92f958",
            "7591f70d4a4d536ead76a56c2fa493fbe22bf2ec7e06c8ddd29da79bd666e516",
        ),
        {**_FINISHED, "attributes": ["monitoringResource", "case:parts"]},
    ),
    "BPIC20DD": NamedLog(
        "Domestic travel claims. The role is more informative than the two resources.",
        Publication(
            "BPIC20_DomesticDeclarations.xes.gz",
            _format_citation("B. van Dongen, 2020", "3f422315-ed9d-4882-891f-e180b5b4feb5", "CC BY-NC 4.0"),
            _BASE_URL + "6a0a26d2-82d0-4018-b1cd-89afb0e8627f/6eeb0328-f991-48c7-95f2-35033504036e",
            "b681556df88103c13beceb448b66501d26e92d65cc90c185c21affa2aa607b9f",
        ),
        {**_FINISHED, "resource_column": "org:role", "attributes": ["case:Amount"]},
    ),
    "BPIC20ID": NamedLog(
        "International travel claims. The role is more informative than the two resources.",
        Publication(
            "BPIC20_InternationalDeclarations.xes.gz",
            _format_citation("B. van Dongen, 2020", "2bbf8f6a-fc50-48eb-aa9e-c4ea5ef7e8c5", "CC BY-NC 4.0"),
            _BASE_URL + "91fd1fa8-4df4-4b1a-9a3f-0116c412378f/d45ee7dc-952c-4885-b950-4579a91ef426",
            "381e793931dbe8c393e7504ec98d66172eb9ba89802d97652c054cd61036598e",
        ),
        {
            **_FINISHED,
            "resource_column": "org:role",
            "attributes": [
                "case:Permit RequestedBudget",
                "case:Permit OrganizationalEntity",
                "case:Permit BudgetNumber",
            ],
        },
    ),
    "BPIC11": NamedLog(
        "Treatments in a hospital's gynaecology department.",
        Publication(
            "BPIC11_Hospital.xes.gz",
            _format_citation("B. van Dongen, 2011", "d9769f3d-0ab0-4fb8-803b-0d1120ffcf54"),
            _BASE_URL + "5ea5bb88-feaa-4e6f-a743-6460a755e05b/6f9640f9-0f1e-44d2-9495-ef9d1bd82218",
            counts=(1_143, 150_291),
        ),
        {
            **_FINISHED,
            "attributes": ["Producer code", "Section", "Specialism code", "Number of executions", "case:Age"],
            "outcome": {"attribute": "activity", "matches": "spoed"},
        },
    ),
    "RoadTrafficFines": NamedLog(
        "The collection of road traffic fines.",
        Publication(
            "RoadTrafficFines.xes.gz",
            _format_citation("M. de Leoni and F. Mannhardt, 2015", "270fd440-1057-4fb9-89a9-b699b47990f5"),
            _BASE_URL + "806acd1a-2bf2-4e39-be21-69b8cad10909/b234b06c-4d4f-4055-9f14-6218e3906d82",
            "5fd307c2742db76dfa788f73dca6b47a80e78672da5cd7df146745d338f82261",
        ),
        {
            **_FINISHED,
            "attributes": [
                "amount",
                "article",
                "vehicleClass",
                "points",
                "dismissal",
                "expense",
                "notificationType",
                "totalPaymentAmount",
            ],
            "outcome": {"contains": "Appeal to Judge"},
        },
    ),
    "Review": NamedLog(
        "Simulated reviews of a journal's submissions.",
        Publication(
            "Review_100cases.xes.gz",
            "W. van der Aalst, the 100-case example log of the process mining book.",
        ),
        {
            **_FINISHED,
            "attributes": [
                "Result by Reviewer A",
                "Result by Reviewer B",
                "Result by Reviewer C",
                "Result by Reviewer X",
            ],
            "outcome": {"contains": "accept"},
        },
    ),
}
