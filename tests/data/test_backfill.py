"""`fit` rejects attributes that are filled in later, and accepts the others."""

import numpy as np
import pytest
from helpers import get_public_log
from service_desk import export_log, simulate_log

from ppm_lightning.data import Preprocessor, public
from ppm_lightning.errors import UserError
from ppm_lightning.logs.catalog import NAMED_LOGS


@pytest.fixture(scope="module", params=[1, 2])
def export(request):
    log = export_log(simulate_log(request.param))
    cases = log.groupby("case_id")
    index, is_closed = cases.ngroup(), cases["activity"].transform("last") == "Close"
    draw = np.random.default_rng(0).random(cases.ngroups)[index]
    return log.assign(
        closed_code=np.where(is_closed & (draw < 0.7), "fixed", None),
        state=cases["activity"].transform("last"),
        update_count=cases["activity"].transform("size"),
        resolver_at_resolve=log["resolved_by"].where(is_closed & (log["activity"] == "Resolve")),
        month=cases["timestamp"].transform("first").dt.month_name(),
        serial=index,
        introduced=np.where(index > index.max() - 100, "x", None),
        retired=np.where(index < index.max() - 60, "x", None),
        rollout=np.where(draw < (index / index.max()) ** 8, "new", "old"),
        code_at_close=np.where(log["activity"] == "Close", "fixed", None),
    )


@pytest.mark.parametrize("name", ["resolved_by", "closed_code", "state", "update_count", "resolver_at_resolve"])
def test_a_backfilled_attribute_is_rejected_by_name(export, name):
    with pytest.raises(UserError, match=rf"Remove '{name}' from `data\.attributes`"):
        Preprocessor(attributes=["priority", name, "team"]).fit(export)


def test_causes_of_delay_and_drifting_attributes_are_accepted(export):
    """Nearly all cases of the team "vendor" are open."""
    names = ["priority", "team", "region", "month", "serial", "introduced", "retired", "rollout", "code_at_close"]
    assert sorted(Preprocessor(attributes=names).fit(export).encoder.attributes) == sorted(names)


def test_the_command_rejects_it_before_training(ppm, export):
    export.to_csv("log.csv", index=False)
    stderr = ppm.run_and_expect_error("fit", "--data.path=log.csv", "--data.attributes=[team,resolved_by]")
    assert "Remove 'resolved_by' from --data.attributes" in stderr and "and 0% of the finished ones" in stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Helpdesk", "Sepsis", "BPIC13I"])
def test_default_attributes_are_accepted_in_an_earlier_export(name):
    get_public_log(NAMED_LOGS[name].publication.file)
    data = getattr(public, name)()
    export = data.log.truncate(data.log.events["timestamp"].quantile(0.5))
    preprocessor = Preprocessor(attributes=data.options.attributes).fit(export)
    assert len(preprocessor.encoder.attributes) == len(data.options.attributes)
