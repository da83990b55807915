"""Each method's numeric cases and mathematical properties, through a real training step."""

import json

import pytest
import torch
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from linear_tasks import LinearTasks, compute_direction, make_tensor
from torchjd import aggregation

from ppm_lightning import mto
from ppm_lightning.components import get_builtin_subclasses

CASES = json.loads((ROOT / "tests" / "fixtures" / "mto_cases.json").read_text(encoding="utf-8"))["cases"]
METHODS = {name.lower(): method for name, method in get_builtin_subclasses(mto.MTOMethod).items()}


def patch_random_functions(monkeypatch, inputs, active):
    """Replace the generator's draws by those of the test case."""
    if "normal_draws" in inputs:
        monkeypatch.setattr(torch, "randn", lambda *_, **__: make_tensor(inputs["normal_draws"])[active])
    if "uniform_draws" in inputs:
        monkeypatch.setattr(torch, "rand", lambda *_, **__: make_tensor(inputs["uniform_draws"]))
    if "order" in inputs:
        orders = ([active.index(j) for j in [*inputs["order"][i], i] if j in active] for i in active)
        monkeypatch.setattr(torch, "randperm", lambda *_, **__: torch.tensor(next(orders)))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_mto_cases(case, monkeypatch):
    inputs = case["inputs"]
    method = METHODS[case["method"].replace("_", "")](**case["hyperparameters"])
    if "feature_grads" in inputs:
        gradients = make_tensor(inputs["feature_grads"])
    else:
        gradients = make_tensor(inputs.get("jacobian") or [[1]] * len(inputs.get("steps", [inputs])[0]["losses"]))[
            :, None
        ]
    steps = inputs.get("steps") or [{"losses": [1] * len(gradients), **inputs}]
    patch_random_functions(
        monkeypatch, inputs, [task for task, on in enumerate(inputs.get("active", [True] * len(gradients))) if on]
    )

    def prepare():
        if "state" in inputs:
            method.learned.values.copy_(make_tensor(inputs["state"]))
        for losses in inputs.get("epoch_losses", []):
            method.end_epoch(make_tensor([torch.nan if loss is None else loss for loss in losses]))

    model = LinearTasks(gradients, make_tensor(inputs["features"]) if "features" in inputs else None, prepare)
    model.fit_steps(method, steps)
    applied = torch.stack(model.head_scales).squeeze(0) if "steps" not in inputs else torch.stack(model.head_scales)
    logged = make_tensor([model.logged_scores.get(f"mto/weight/{task}", 0) for task in model.task_names])
    results = {
        "weights": lambda: logged if "jacobian" in inputs else applied,
        "head_scale": lambda: applied,
        "gradient": lambda: model.features.grad[0],
        "feature_grad": lambda: model.features.grad,
        "state": lambda: method.learned.values,
        "state_grad": lambda: method.learned.values.grad,
    }
    for field, expected in case["expected"].items():
        tolerance = {"rtol": case["tolerance"]["rtol"], "atol": case["tolerance"]["atol"][field]}
        torch.testing.assert_close(
            results[field](), make_tensor(expected), **tolerance, msg=lambda text, f=field: f"{f}: {text}"
        )


def test_mto_cases_cover_every_method():
    assert {case["method"].replace("_", "") for case in CASES} == set(METHODS)


@st.composite
def draw_jacobians(draw, decades=3):
    """Two to five independent gradients, whose norms differ by up to twice `decades` powers of ten."""
    generator, tasks = torch.Generator().manual_seed(draw(st.integers(0, 10**6))), draw(st.integers(2, 5))
    norms = 10 ** (decades * (2 * torch.rand(tasks, 1, generator=generator, dtype=torch.float64) - 1))
    return norms * torch.randn(tasks, 7, generator=generator, dtype=torch.float64)


def compute_cosines(jacobian, update):
    return torch.cosine_similarity(jacobian, update[None], eps=0)


few_examples = settings(max_examples=15)


@pytest.mark.parametrize("method", [mto.MGDA, mto.UPGrad, mto.NashMTL, lambda: mto.CAGrad(c=1.5)])
@few_examples
@given(draw_jacobians())
def test_direction_conflicts_with_no_task(method, jacobian):
    assert (compute_cosines(jacobian, compute_direction(method(), jacobian)) > -1e-6).all()


@few_examples
@given(draw_jacobians())
def test_pcgrad_conflicts_with_neither_of_two_tasks(jacobian):
    assert (compute_cosines(jacobian[:2], compute_direction(mto.PCGrad(), jacobian[:2])) > -1e-6).all()


@few_examples
@given(draw_jacobians())
def test_imtl_projects_equally(jacobian):
    assert compute_cosines(jacobian, compute_direction(mto.IMTL(), jacobian)).std() < 1e-6


@few_examples
@given(draw_jacobians())
def test_nash_ignores_the_scale_of_each_loss(jacobian):
    unit = jacobian / jacobian.norm(dim=1, keepdim=True)
    torch.testing.assert_close(compute_direction(mto.NashMTL(), jacobian), compute_direction(mto.NashMTL(), unit))


@few_examples
@given(draw_jacobians())
def test_cagrad_stays_in_its_radius_and_raises_the_smallest_dot_product(jacobian):
    mean, update = jacobian.mean(0), compute_direction(mto.CAGrad(0.4), jacobian) * (1 + 0.4**2)
    assert (update - mean).norm().item() == pytest.approx(0.4 * mean.norm().item(), rel=1e-6)
    assert (jacobian @ update).min() > (jacobian @ mean).min()


@pytest.mark.parametrize("name", sorted(set(METHODS) - {"rlw", "pcgrad"}))
@settings(max_examples=5)
@given(draw_jacobians(), st.randoms(use_true_random=False))
def test_the_order_of_the_tasks_does_not_matter(name, jacobian, random):
    def compute_update(order):
        torch.manual_seed(0)
        step = {"losses": [1.0 + task for task in order], "losses_after": [1.0] * len(order)}
        return (
            LinearTasks(jacobian[order, None], torch.ones(1, 7).double())
            .fit_steps(METHODS[name](), [step])
            .features.grad
        )

    order = list(range(len(jacobian)))
    torch.testing.assert_close(
        compute_update(order), compute_update(random.sample(order, len(order))), rtol=1e-5, atol=1e-9
    )


@pytest.mark.parametrize(
    ("method", "aggregator", "factor"),
    [
        (mto.EW, aggregation.Sum, 1),
        (mto.Scalarization, aggregation.Mean, 1),
        (mto.MGDA, lambda: aggregation.MGDA(epsilon=1e-9, max_iters=3000), 1),
        (mto.UPGrad, aggregation.UPGrad, 1),
        (mto.IMTL, aggregation.IMTLG, 1),
        (mto.CAGrad, lambda: aggregation.CAGrad(c=0.5), 1 / 1.25),
    ],
)
@settings(max_examples=5)
@given(draw_jacobians(decades=0.2))
def test_torchjd_agrees(method, aggregator, factor, jacobian):
    expected = factor * aggregator()(jacobian)
    assert (compute_direction(method(), jacobian) - expected).norm() < 0.02 * expected.norm()


@settings(max_examples=5)
@given(draw_jacobians(decades=0.2))
def test_nash_bargains_at_least_as_well_as_torchjd(jacobian):
    # TorchJD's solver can stop before the optimum, so this compares the objective: the product of the utilities.
    reference = aggregation.NashMTL(len(jacobian), optim_niter=100)(jacobian)
    direction = compute_direction(mto.NashMTL(), jacobian)
    assert direction.norm().item() == pytest.approx(1)
    assert (jacobian @ direction).prod() >= (jacobian @ reference).prod() * (1 - 1e-5)
    # At the optimum, the direction is the mean of the gradients, each divided by its utility.
    torch.testing.assert_close(direction, (jacobian / (jacobian @ direction)[:, None]).mean(0), rtol=1e-5, atol=1e-6)


@few_examples
@given(draw_jacobians())
def test_torchjd_agrees_on_pcgrad_where_the_order_cannot_matter(jacobian):
    torch.testing.assert_close(compute_direction(mto.PCGrad(), jacobian[:2]), aggregation.PCGrad()(jacobian[:2]))


@pytest.mark.parametrize("method", [mto.MGDA, mto.UPGrad, mto.CAGrad, mto.IMTL, mto.NashMTL])
@settings(max_examples=3)
@given(draw_jacobians())
def test_a_zero_gradient_does_not_change_the_direction(method, jacobian):
    with_zero_row = torch.cat([jacobian[:1], 0 * jacobian[:1], jacobian[1:]])
    torch.testing.assert_close(compute_direction(method(), with_zero_row), compute_direction(method(), jacobian))


def test_a_subclass_of_a_capturable_method_gets_no_zero_gradients():
    class Subclass(mto.MGDA):
        def weights(self, geometry):
            assert geometry.norms.tolist() == [3, 4]
            return super().weights(geometry)

    direction = compute_direction(Subclass(), make_tensor([[3, 0], [0, 0], [0, 4]]))
    torch.testing.assert_close(direction, make_tensor([3 * 16 / 25, 4 * 9 / 25]))


def test_the_search_grids():
    assert [len(mto.Scalarization.search_grid(tasks)) for tasks in (2, 3, 4, 5)] == [9, 36, 84, 126]
    assert mto.FAMO.search_grid(3) == [{"gamma": 0.0001}, {"gamma": 0.001}, {"gamma": 0.01}]
    assert mto.EW.search_grid(3) == [{}]
