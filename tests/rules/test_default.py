"""What the default rule promises by construction, whatever it is told."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sps_triton import SPS, SPSAdam, stats
from sps_triton.rules.rule import Choice, Rule
from tests.problems import batches, give_gradients, loss_of, network, parameters, weights

WIDTH = 16


def run(losses, scales=None, rule=SPSAdam, **options):
    """The figures of each step on one matrix, whose gradient is all ones times that step's scale."""
    (weight,) = parameters((WIDTH, WIDTH))
    optimizer = rule([weight], **{"fresh": True, "warmup_steps": 0, **options})
    history = []
    for loss, scale in zip(losses, scales or [1.0] * len(losses), strict=True):
        weight.grad = torch.full_like(weight, scale)
        optimizer.step(loss=loss)
        history.append(stats(optimizer))
    return history


@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=20), st.floats(-1e6, 1e6), st.booleans())
def test_no_loss_or_target_takes_the_step_outside_its_bounds(losses, target, fresh):
    floor, cap = (0.25, 1.2) if fresh else (0.005, 0.7)
    for t, figures in enumerate(run(losses, target=target, fresh=fresh), 1):
        assert floor / math.sqrt(1 + t / 200) <= figures["step_size"] * WIDTH <= cap * (1 + 1e-9)


@pytest.mark.parametrize(
    ("losses", "options", "bound", "size"),
    [
        ([2.0] * 40, {"fresh": False}, "polyak", 0.55 * 2 / WIDTH**2),
        ([1002.0] * 40, {"fresh": False, "target": 1001.9}, "polyak", 0.55 * 1 / WIDTH**2),
        ([2.0] * 40, {"fresh": False, "target": 2.5}, "polyak", 0.55 * 2 / WIDTH**2),
        ([100.0] * 40, {}, "cap", 1.2 / WIDTH),
        ([90.0, 110.0] * 200, {}, "noise", 0.15 / math.sqrt(0.2 * (1 + 400 * 0.2**2 / 200)) / WIDTH),
        ([0.0] * 40, {}, "floor", 0.25 / WIDTH),
        ([100.0] * 40, {"max_step": 1e-3}, "max_step", 1e-3),
    ],
)
def test_stats_name_the_bound_that_set_the_step(losses, options, bound, size):
    figures = run(losses, **options)[-1]
    assert (figures["bound"], figures["fresh"]) == (bound, options.get("fresh", True))
    assert figures["step_size"] == pytest.approx(size, rel=0.01)


@pytest.mark.parametrize("rule", [SPS, SPSAdam])
@pytest.mark.parametrize(("loss", "scale"), [(2e9, 1.0), (2.0, 1e9), (2e9, 1e9)])
def test_one_wild_batch_hardly_changes_the_steps_after_it(rule, loss, scale):
    history = run([2.0] * 30 + [loss] + [2.0] * 30, [1.0] * 30 + [scale] + [1.0] * 30, rule, fresh=False)
    ratios = [figures["step_size"] / history[29]["step_size"] for figures in history[30:]]
    assert 0.5 < min(ratios) <= max(ratios) < 2
    assert ratios[-1] == pytest.approx(1, abs=0.05)


def test_a_gradient_that_had_vanished_is_taken_up_again_at_once():
    history = run(
        [1.0] * 20 + [1e-20] * 400 + [1.0] * 90, [1.0] * 20 + [1e-20] * 400 + [1.0] * 90, fresh=False
    )
    assert history[-1]["step_size"] == pytest.approx(history[19]["step_size"], rel=0.1)


@pytest.mark.parametrize("schedule", [lambda t: 1.0, lambda t: 1 - t / 12])
def test_only_the_ratio_of_two_groups_counts_whichever_is_one(rule, schedule):
    ends = []
    for rates in ((1 / 16, 1.0), (1.0, 16.0)):
        model = network()
        optimizer = rule(
            [{"params": m.parameters(), "lr": lr} for m, lr in zip(model[::2], rates, strict=True)]
        )
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
        for batch in batches(10):
            optimizer.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        ends.append(weights(model))
    torch.testing.assert_close(*ends)


def test_an_lr_on_all_groups_multiplies_the_step():
    assert run([100.0], lr=3.0)[0]["step_size"] == pytest.approx(3 * 1.2 / WIDTH)


def harmonic(step, state):
    total = state[0] + step.loss
    return Choice(size=1 / total, bound=0.0, ramp=1.0, unit=1.0, clip=1.0, pull=0.0), (total,)


class Harmonic(SPS):
    RULE = Rule(choose=harmonic, state=("total",))


def test_a_new_rule_is_one_function_and_runs_on_each_backend(place):
    params = parameters((3,), device=place.device)
    optimizer = Harmonic(params, backend=place.backend)
    for loss in (1.0, 3.0):
        state, optimizer = optimizer.state_dict(), Harmonic(params, backend=place.backend)
        optimizer.load_state_dict(state)
        give_gradients(params)
        optimizer.step(loss=loss)
    assert stats(optimizer)["step_size"] == 0.25
