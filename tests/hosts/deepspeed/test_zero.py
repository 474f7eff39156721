"""Every ZeRO stage gives the weights of one plain process, for one small all-reduce a step."""

from dataclasses import replace
from itertools import cycle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sps_triton
from sps_triton.formulas.records import SUMS_WIDTH
from sps_triton.hosts.deepspeed.layouts import partition
from sps_triton.sharding import Ranks
from tests.hosts.deepspeed.rounds import launch
from tests.hosts.deepspeed.runs import (
    CLASSES,
    COMPACT,
    FEATURES,
    WRAPPERS,
    Case,
    assert_matches,
    criterion,
    distance,
    engine_for,
    my_batches,
    network,
    one_process,
    outcome,
    run,
    train,
)

STAGES = (0, 1, 2, 3)
CASES = {
    f"{rule}-zero{stage}-{precision}": Case(stage, rule, precision)
    for stage in STAGES
    for rule in ("SPS", "SPSIMA", "SPSAdam")
    for precision in ("fp32", "bf16")
}
INTERPRETED = Case(2, steps=3, params={"backend": "triton"})
BAD_STEP = 2


def without_the_sum(case):
    with mock.patch.object(Ranks, "add_up"):
        return run(case)


def interpreted(case):
    engine = train(engine_for(case), case)
    buckets = {type(bucket).__name__ for bucket in engine.basic_optimizer.stepper.plan._buckets}
    return {**outcome(engine), "buckets": buckets}


def realigned(case):
    with (
        mock.patch.object(partition, "VECTOR_DEVICES", ("cpu",)),
        mock.patch.object(torch, "cat", wraps=torch.cat) as cat,
    ):
        result = run(case)
    return {**result, "copied": any(call.args[0][0].numel() > 1 for call in cat.call_args_list)}


def phases(case):
    """At each step, where each piece's arrays start, in elements."""
    engine = engine_for(case)
    optimizer, seen = engine.basic_optimizer, []

    def take_step(shards, *arguments, **keywords):
        seen.append(
            [[array.data_ptr() // array.itemsize for array in shards.arrays(i)] for i in range(len(shards.x))]
        )
        type(optimizer).take_step(optimizer, shards, *arguments, **keywords)

    with mock.patch.object(optimizer, "take_step", take_step):
        train(engine, case, range(2)).save_checkpoint(folder := f"phases-{case.precision}")
        engine.load_checkpoint(folder)
        train(engine, case, range(2, case.steps))
    return {**outcome(engine), "starts": seen}


def waits_after_the_update(case):
    """The weights at the step's last wait for the device, and after the step."""
    from deepspeed.accelerator import get_accelerator

    engine, seen = engine_for(case), [None]

    def held():
        return torch.cat([parameter.ds_tensor for parameter in engine.module.parameters()]).tolist()

    with mock.patch.object(get_accelerator(), "synchronize", lambda *_: seen.append(held())):
        train(engine, case, [0])
    return seen[-1], held()


def nan_on_one_rank(case):
    def alter(loss, step):
        return loss * torch.nan if step == BAD_STEP and dist.get_rank() == 1 else loss

    engine = train(engine_for(case), case, range(BAD_STEP + 1), alter)
    norm = float(engine.get_global_grad_norm())
    return {**outcome(train(engine, case, range(BAD_STEP + 1, case.steps))), "skipped_norm": norm}


def compact(case):
    engine = train(engine_for(case), case)
    dtypes = {tensor.dtype for state in engine.basic_optimizer.state.values() for tensor in state.values()}
    return {**outcome(engine), "dtypes": dtypes}


class Lopsided(nn.Module):
    """`gain` is a group of one element, of which most ranks hold nothing, and `spare` is never used."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gain = nn.Parameter(torch.ones(1))
        self.linear = nn.Linear(FEATURES, CLASSES)
        self.spare = nn.Linear(3, 3)

    def forward(self, inputs):
        return self.gain * self.linear(inputs)


def gain_apart(model):
    rest = [*model.linear.parameters(), *model.spare.parameters()]
    return [{"params": [model.gain]}, {"params": []}, {"params": rest, "weight_decay": 0.1}]


def gain_alone(model):
    model.requires_grad_(False).gain.requires_grad_(True)
    return [{"params": list(model.parameters())}]


def lopsided(case, groups):
    engine = train(engine_for(case, Lopsided(), groups), case)
    return outcome(engine)


class Fitful(nn.Module):
    """Uses its second layer on some steps only, as a model with several heads does."""

    def __init__(self, calls_per_step):
        super().__init__()
        self.always, self.sometimes = network(), nn.Linear(CLASSES, CLASSES)
        self.uses = (used for used in cycle([True, False]) for _ in range(calls_per_step))

    def forward(self, inputs):
        logits = self.always(inputs)
        return logits + self.sometimes(logits) if next(self.uses) else logits


def fitful(case):
    return outcome(train(engine_for(case, Fitful(case.accumulation)), case))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.record = {"reduced": [], "passes": set(), "reads": 0}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        sizes = [leaf.numel() for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        if name == "allreduce_":
            self.record["reduced"] += sizes
        elif max(sizes, default=0) > 100 and not function.is_view:
            self.record["passes"].add(name)
        self.record["reads"] += name == "_local_scalar_dense"
        return function(*args, **kwargs or {})


def operations_of_a_step(case, width):
    """All that `engine.step()` asks of torch. The Numba kernels are not among it."""
    engine = engine_for(case, nn.Sequential(nn.Linear(FEATURES, width), nn.Linear(width, CLASSES)))
    train(engine, case, range(2))
    for inputs, labels in my_batches(engine, case, 2):
        engine.backward(criterion(engine(inputs), labels))
        with Recorder() as recorder:
            engine.step()
    assert sps_triton.stats(engine)["step"] == 3
    return recorder.record


@pytest.fixture(scope="module")
def results():
    def matrix(ranks):
        return {(name, ranks): (run, case) for name, case in CASES.items()}

    two = {("no sum", stage): (without_the_sum, Case(stage)) for stage in STAGES}
    two |= {("compact", stage): (compact, Case(stage, precision="bf16", params=COMPACT)) for stage in STAGES}
    two |= {"interpreted": (interpreted, INTERPRETED), "realigned": (realigned, Case(2))}
    two |= {("phases", precision): (phases, Case(3, precision=precision)) for precision in ("fp32", "bf16")}
    nothing_stays = {"stage3_param_persistence_threshold": 0}
    two["waits"] = waits_after_the_update, Case(3, precision="bf16", zero=nothing_stays)
    for name, case in WRAPPERS.items():
        two["nan", name] = nan_on_one_rank, case
        two["fitful", name] = fitful, replace(case, rule="SPSIMA")
        two |= {("operations", name, width): (operations_of_a_step, case, width) for width in (4, 90)}
    three = {
        (groups.__name__, stage): (lopsided, Case(stage), groups)
        for groups in (gain_apart, gain_alone)
        for stage in STAGES
    }
    return launch((2, matrix(2) | two), (3, matrix(3) | three), env={"TRITON_INTERPRET": "1"})


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", CASES)
def test_zero_with_accumulation_groups_and_default_clipping_matches_one_process(results, name, ranks):
    expected = one_process(CASES[name])
    assert expected["grad_norm"] > 1, "clipping at DeepSpeed's default would have had no effect"
    assert_matches(results[name, ranks], expected, CASES[name].precision)


@pytest.mark.parametrize("stage", STAGES)
def test_the_comparison_fails_without_the_sum_over_ranks(results, stage):
    assert distance(results["no sum", stage][0], one_process(Case(stage))) > 1e-3


def test_the_triton_kernels_run_under_zero(results):
    assert [rank["buckets"] for rank in results["interpreted"]] == [{"TritonBucket"}] * 2
    assert_matches(results["interpreted"], one_process(Case(steps=INTERPRETED.steps)))


def test_a_gradient_that_is_copied_into_alignment_gives_the_same_weights(results):
    assert any(rank["copied"] for rank in results["realigned"])
    assert_matches(results["realigned"], one_process(Case()))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_stage_3_with_odd_sizes_keeps_all_arrays_in_phase_with_no_copy_at_each_step(results, precision):
    for rank in results["phases", precision]:
        assert all(len({start % 8 for start in piece}) == 1 for step in rank["starts"] for piece in step)
        assert any(piece[0] % 8 for piece in rank["starts"][0])
        assert rank["starts"][-1] == rank["starts"][2]
    assert_matches(results["phases", precision], one_process(Case(precision=precision)), precision)


def test_stage_3_waits_for_the_new_weights_before_another_stream_may_gather_them(results):
    for at_the_wait, after in results["waits"]:
        assert at_the_wait == after


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_nan_on_one_rank_skips_the_step_on_all(results, name):
    case = WRAPPERS[name]
    expected = one_process(case, [step for step in range(case.steps) if step != BAD_STEP])
    assert_matches(results["nan", name], expected, case.precision)
    for rank in results["nan", name]:
        assert (rank["stats"]["skipped"], rank["skipped_norm"]) == (1, float("inf"))


@pytest.mark.parametrize("stage", STAGES)
def test_master_weights_can_have_bfloat16_state(results, stage):
    ranks = results["compact", stage]
    assert [rank["dtypes"] for rank in ranks] == [{torch.bfloat16}] * 2
    assert distance(*ranks) == 0
    assert_matches(ranks, one_process(Case(precision="bf16")), "bf16")


@pytest.mark.parametrize("groups", [gain_apart, gain_alone])
@pytest.mark.parametrize("stage", STAGES)
def test_empty_shards_and_unused_or_frozen_parameters_match_one_process(results, stage, groups):
    assert_matches(results[groups.__name__, stage], one_process(Case(stage), model=Lopsided(), groups=groups))


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_layer_that_only_some_steps_use_matches_one_process(results, name):
    case = replace(WRAPPERS[name], rule="SPSIMA")
    assert_matches(results["fitful", name], one_process(case, model=Fitful(1)), case.precision)


@pytest.mark.parametrize("width", [4, 90])
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_step_has_one_all_reduce_of_constant_size(results, name, width):
    assert [rank["reduced"] for rank in results["operations", name, width]] == [[SUMS_WIDTH]] * 2


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_step_only_copies_and_gathers_weights_beside_the_kernels(results, name):
    publishing = {
        "copy_",
        "_foreach_copy_",
        "_allgather_base_",
        "allgather_",
        "zero_",
        "_foreach_zero_",
        "new_empty",
        "is_pinned",
    }
    for rank in results["operations", name, 90]:
        assert rank["passes"] <= publishing
        # The CPU backend reads one scalar, and stage 3 the constant on the host that stands in for its norm.
        assert rank["reads"] <= 1 + (WRAPPERS[name].stage == 3)
