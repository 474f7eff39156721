"""Cases in which a rule that reads the loss can diverge or stall, on synthetic data, against swept AdamW."""

import copy
from functools import cache

import pytest
import torch

from benchmarks.quality import baselines, drawn, game, hard_cases, ours
from benchmarks.quality.sweep import best_rate
from benchmarks.quality.training import build, final_loss, zero_target
from sps_triton import SPS, SPSIMA, SPSAdam, stats

PLAIN = hard_cases.on_mlp("", hard_cases.classifier, steps=400)


@pytest.fixture(autouse=True, scope="module")
def _bodies_in_a_temporary_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(drawn, "BODIES", tmp_path_factory.mktemp("bodies"))
        yield


@cache
def swept(task):
    loss_at = cache(lambda rate: final_loss(task, baselines.adamw(rate), None, seed=0))
    return loss_at(best_rate(loss_at, task.adamw_lr))


def behind_adamw(task, signal=zero_target, method=None):
    return (final_loss(task, method or ours.polyak(), None, 0, signal) - swept(task)) / abs(swept(task))


@pytest.mark.parametrize(
    "name",
    [
        "second-loss",
        "growing-sum",
        "late-penalty",
        "shrunk",
        "divided",
        "multiplied",
        "clipped",
        "gaussian-nll",
        "kl",
    ],
)
def test_a_hard_problem_ends_within_five_percent(name):
    assert behind_adamw(hard_cases.TASKS[name]) < 0.05


def test_a_fine_tune_at_batch_one_does_no_harm():
    task = hard_cases.TASKS["batch-1"]
    assert final_loss(task, ours.polyak(), None, 0) < 1.02 * build(task, None, 0).validate()


@pytest.mark.parametrize("name", ["reinforce", "grpo", "grpo-uneven"])
def test_a_policy_learns_from_its_surrogate_as_it_is(name):
    task = hard_cases.TASKS[name]
    start = build(task, None, 0).validate()
    assert start - final_loss(task, ours.polyak(), None, 0) > 0.8 * (start - swept(task))


def test_two_optimizers_that_play_against_each_other():
    """A single run is chaotic. 2⁻⁷ is AdamW's best rate."""
    found, wanted = (
        sum(game.final_distance(method, seed) for seed in range(100, 108))
        for method in (ours.polyak(), baselines.adamw(2**-7))
    )
    assert found < 1.05 * wanted


SIGNALS = {
    **hard_cases.SIGNALS,
    "a target that is passed": lambda step, batch, loss: (loss, 1.4),
    "a teacher that fails on some batches": lambda step, batch, loss: (loss, 8.0 if step % 8 == 7 else 0.5),
}


@pytest.mark.parametrize("name", SIGNALS)
def test_a_misleading_loss_or_target(name):
    assert behind_adamw(PLAIN, SIGNALS[name]) < 0.05


@pytest.mark.parametrize("rule", [SPS, SPSIMA])
def test_the_other_directions_need_no_tuning_either(rule):
    assert behind_adamw(PLAIN, method=ours.polyak(rule)) < 0.05


def test_a_student_that_starts_as_its_teacher_moves_on():
    teacher = copy.deepcopy(build(PLAIN, None, seed=0))
    assert (
        behind_adamw(PLAIN, lambda step, batch, loss: (loss, teacher.loss(teacher.model, *batch).item()))
        < 0.05
    )


def test_a_loss_without_noise_passes_through_zero():
    x = torch.zeros(8, dtype=torch.float64, requires_grad=True)
    optimizer = SPSAdam([x])
    for step in range(400):
        optimizer.param_groups[0]["lr"] = 1 - step / 400
        optimizer.zero_grad()
        optimizer.backward((x - 1).square().mean() - 0.8)
        optimizer.step()
    assert stats(optimizer)["loss"] < -0.79
