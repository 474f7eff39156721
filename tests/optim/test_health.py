import math
import warnings

import pytest
import torch

from sps_triton import SPS, stats
from tests.problems import give_gradients, parameters


def reports(device, losses, lr=1.0, **options):
    params = parameters((4,), device=device)
    optimizer = SPS(params, **options)
    optimizer.param_groups[0]["lr"] = lr
    give_gradients(params)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for loss in losses:
            optimizer.step(loss=loss)
            if device == "cuda":
                torch.cuda.synchronize()
    return [str(warning.message) for warning in caught if "SPS" in str(warning.message)]


@pytest.mark.parametrize(
    ("loss", "options", "told"),
    [
        (math.nan, {}, "skipped the last"),
        (1.0, {"safeguard": False, "target": 2.0}, "steps of size zero"),
        (1.0, {"lr": 1e-4}, "peak at 1.0"),
    ],
)
def test_a_run_that_does_not_learn_is_reported_once(device, loss, options, told):
    (report,) = reports(device, [loss / (1 + t) for t in range(130)], **options)
    assert told in report


def test_a_run_with_a_few_overflows_is_not(device):
    assert not reports(device, [math.inf] * 20 + [1 / t for t in range(1, 120)])


@pytest.mark.parametrize("fresh", [False, True])
def test_a_loss_without_a_value_is_reported_where_it_slows_the_run(device, fresh):
    assert ["surrogate" in report for report in reports(device, [0.0] * 50, fresh=fresh)] == [True] * (
        not fresh
    )


def said(rates, steps=60):
    """The warnings of a run whose groups have the rates that `rates` gives for each step."""
    optimizer = SPS([{"params": parameters((4,))} for _ in rates(0)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for t in range(steps):
            for group, lr in zip(optimizer.param_groups, rates(t), strict=True):
                group["lr"] = lr
                give_gradients(group["params"])
            optimizer.step(loss=1.0)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    "rates",
    [
        lambda t: [3e-4 * min(1, t / 20)],
        lambda t: [1.0 if t < 1 else 3e-4],
        lambda t: [1.0 if t < 15 else 3e-4 * (1 - t / 100)],
        lambda t: [1.0, 3e-4],
        lambda t: [1.0, 0.0, 1.0 if t < 15 else torch.tensor(3e-4)],
    ],
)
def test_an_adam_rate_is_reported_early_however_it_is_given(rates):
    (report,) = said(rates)
    assert "Adam learning rate" in report


@pytest.mark.parametrize(
    "rates",
    [
        lambda t: [t / 20_000],
        lambda t: [0.1 ** (t // 40)],
        lambda t: [(1 + math.cos(math.pi * t / 200)) / 2],
        lambda t: [0.65**layer for layer in range(24)],
        lambda t: [1.0, 16.0, 0.0],
    ],
)
def test_a_schedule_that_passes_through_small_rates_is_not(rates):
    assert not said(rates, steps=200)


def test_one_cycle_with_an_adam_peak_is_refused_before_the_first_step():
    (weight,) = parameters((4,))
    optimizer = SPS([weight])
    torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1e-3, total_steps=9, cycle_momentum=False)
    give_gradients([weight])
    with pytest.raises(ValueError, match=r"max_lr=0\.001 looks like an Adam"):
        optimizer.step(loss=1.0)
    assert stats(optimizer)["step"] == 0
