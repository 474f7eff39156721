"""torch's own ways to shard, in a plain loop on four ranks; and the Trainer on two-dimensional meshes."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from sps_triton import SPS, SPSAdam, stats
from sps_triton.optim import find_optimizer
from tests import language
from tests.hosts import hosts
from tests.language import assert_identical, assert_same_run
from tests.launch import on_ranks

STEPS, ROWS = 6, 16


def network():
    """Its last layer has fewer rows than there are ranks, so some shards are empty."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 9), nn.LayerNorm(9), nn.Linear(9, 3))


def loss_on(model, step, part, parts):
    inputs = torch.randn(ROWS, 7, generator=torch.Generator().manual_seed(step)).chunk(parts)[part]
    return 2 * nn.functional.cross_entropy(model(inputs), inputs[:, :3].argmax(1))


def loop(model, optimizer, share=(0, 1), steps=range(STEPS)):
    """Two micro-batches a step, with a clip that must do nothing."""
    history, norms = [], []
    for step in steps:
        for half in (0, 1):
            find_optimizer(optimizer).backward(loss_on(model, step, 2 * share[0] + half, 2 * share[1]) / 2)
        if isinstance(model, FullyShardedDataParallel):
            norms.append(model.clip_grad_norm_(0.01).item())
        else:
            nn.utils.clip_grad_norm_(list(model.parameters())[-2:], 0.01)  # torch cannot mix meshes
        optimizer.step()
        optimizer.zero_grad()
        history.append(stats(optimizer))
    run = hosts.outcome(model, find_optimizer(optimizer), history, network())
    return {**run, "norms": norms}


def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def fsdp1(**options):
    policy = ModuleWrapPolicy([nn.Linear])
    model = FullyShardedDataParallel(
        network(), device_id=torch.device("cpu"), auto_wrap_policy=policy, **options
    )
    return model, (dist.get_rank(), 4)


def fsdp2(*shape):
    model, grid = network(), mesh(*shape)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=grid)
    return model, (dist.get_rank(), 4)


def tensor_parallel(data_ranks):
    grid = mesh(data_ranks, 4 // data_ranks)
    model = parallelize_module(network(), grid["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if data_ranks > 1:
        fully_shard(model, mesh=grid["outer"])
    return model, (grid["outer"].get_local_rank(), data_ranks)


WRAPS = {
    "fsdp1 flat": fsdp1,
    "fsdp1 original": partial(fsdp1, use_orig_params=True),
    "fsdp1 hybrid": lambda: fsdp1(
        use_orig_params=True, sharding_strategy=ShardingStrategy.HYBRID_SHARD, device_mesh=mesh(2, 2)
    ),
    "fsdp1 unsharded": partial(fsdp1, sharding_strategy=ShardingStrategy.NO_SHARD),
    "fsdp2": partial(fsdp2, 4),
    "hsdp": partial(fsdp2, 2, 2),
    "tensor": partial(tensor_parallel, 1),
    "tensor and fsdp2": partial(tensor_parallel, 2),
}
MISSED = ["fsdp1 flat", "fsdp1 original", "fsdp2", "tensor"]


def make(model, rule=SPSAdam):
    return rule(model.parameters(), target=0.1, **language.options_of(getattr(rule, "func", rule)))


PACKED = partial(SPSAdam, state_dtype=torch.int8)


def wrapped(name, rule=SPSAdam):
    model, share = WRAPS[name]()
    return loop(model, make(model, rule), share)


def moved(name):
    """A model is cast and emptied after the optimizer is made, and is parked between steps."""
    model, share = WRAPS[name]()
    optimizer, start = make(model), copy.deepcopy(model.state_dict())
    model.bfloat16().float().to_empty(device="cpu").load_state_dict(start)
    history = loop(model, optimizer, share, range(3))["history"]
    run = loop(model.double().float().to("cpu"), optimizer, share, range(3, STEPS))
    return {**run, "history": history + run["history"]}


def with_a_missed_backward(name):
    model, share = WRAPS[name]()
    optimizer = make(model)
    for _ in range(2):
        loss_on(model, 0, *share).backward()
        optimizer.backward(loss_on(model, 1, *share))
        with pytest.raises(RuntimeError, match="from 2 backward passes"):
            optimizer.step()
        model.zero_grad()
    return loop(model, optimizer, share)


def resumed(folder, first, second, rule=SPSAdam):
    model, share = WRAPS[first]()
    optimizer = make(model, rule)
    history = loop(model, optimizer, share, range(3))["history"]
    checkpoint.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    model, share = WRAPS[second]()
    optimizer = make(model, rule)
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    checkpoint.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    run = loop(model, optimizer, share, range(3, STEPS))
    return {**run, "history": history + run["history"]}


def zero_redundancy(resume, **options):
    model, share = nn.parallel.DistributedDataParallel(network()), (dist.get_rank(), 4)
    new = partial(ZeroRedundancyOptimizer, optimizer_class=SPSAdam, target=0.1, **language.OPTIONS, **options)
    optimizer = new(model.parameters())
    history = loop(model, optimizer, share, range(3))["history"]
    for rank in range(4):
        optimizer.consolidate_state_dict(rank)
        if rank == dist.get_rank():
            saved = optimizer.state_dict()
    if resume:
        optimizer = new(model.parameters())
        optimizer.load_state_dict(saved)
    run = loop(model, optimizer, share, range(3, STEPS))
    return {**run, "history": history + run["history"]}


def overflow_on_one_rank():
    model, share = fsdp1()
    optimizer, scaler, history = make(model), ShardedGradScaler("cpu", init_scale=64.0), []
    for step in (0, 1, None, 2, 3, 4, 5):
        optimizer.backward(loss_on(model, step or 0, *share), scaler=scaler)
        if step is None and dist.get_rank() == 1:
            next(model.parameters()).grad[0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        history += [stats(optimizer)] * (step is not None)
    return {**hosts.outcome(model, optimizer, history, network()), "scale": scaler.get_scale()}


def trainer_under_hsdp(target):
    from accelerate import ParallelismConfig

    grid = ParallelismConfig(dp_replicate_size=2, dp_shard_size=2)
    return hosts.train(hosts.trainer(target, args={"fsdp": True, "parallelism_config": grid}))


def trainer_under_tensor_parallelism(folder, target):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    hosts.reset()
    grid = DistributedConfig(tp_size=2, fsdp_size=2)
    model = AutoModelForCausalLM.from_pretrained(f"{folder}/student", distributed_config=grid)
    return hosts.train(hosts.trainer(target, network=model, args={"data_ranks": 2}))


def on_four_ranks(folder):
    hosts.pretend_gpus()
    cases = {name: partial(wrapped, name) for name in WRAPS}
    cases["stateless"] = partial(wrapped, "fsdp2", SPS)
    for first, second in [("fsdp2", "fsdp2"), ("fsdp1 hybrid",) * 2, ("hsdp", "tensor and fsdp2")]:
        cases["resumed", first] = partial(resumed, f"{folder}/{first}", first, second)
    cases["resumed", "stateless"] = partial(resumed, f"{folder}/stateless", "fsdp2", "fsdp2", SPS)
    cases.update({("zero redundancy", resume): partial(zero_redundancy, resume) for resume in (False, True)})
    cases.update({("moved", name): partial(moved, name) for name in ("fsdp2", "tensor")})
    cases.update({("missed", name): partial(with_a_missed_backward, name) for name in MISSED})
    cases.update({("int8", name): partial(wrapped, name, PACKED) for name in ("fsdp2", "fsdp1 hybrid")})
    for first, second in [("fsdp2", "fsdp2"), ("fsdp1 hybrid",) * 2, ("hsdp", "fsdp2")]:
        cases["int8 resumed", first] = partial(resumed, f"{folder}/int8 {first}", first, second, PACKED)
    cases["int8", "zero redundancy"] = partial(zero_redundancy, False, state_dtype=torch.int8)
    cases["int8 resumed", "zero redundancy"] = partial(zero_redundancy, True, state_dtype=torch.int8)
    cases["overflow"] = overflow_on_one_rank
    cases.update({("trainer", target): partial(trainer_under_hsdp, target) for target in hosts.TARGETS})
    for target in hosts.TARGETS:
        cases["trainer tensor", target] = partial(trainer_under_tensor_parallelism, folder, target)
    return hosts.each(cases)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    language.model().save_pretrained(folder / "student")
    return on_ranks(on_four_ranks, 4, str(folder))


def one_process(rule=SPSAdam):
    model = network()
    optimizer, history = make(model, rule), []
    for step in range(STEPS):
        loss = loss_on(model, step, 0, 1)
        loss.backward()
        optimizer.step(loss=loss)
        optimizer.zero_grad()
        history.append(stats(optimizer))
    return {"start": language.weights(network()), "weights": language.weights(model), "history": history}


@pytest.mark.parametrize("name", WRAPS)
def test_each_way_to_shard_matches_one_process(ranks, name):
    run, expected = hosts.result(ranks, name), one_process()
    assert (run["stepped"] < 0.7) == (name != "fsdp1 unsharded")
    assert_same_run(run, expected)
    if name.startswith("fsdp1"):
        assert run["norms"] == pytest.approx([step["grad_norm"] for step in expected["history"]], 1e-4)


@pytest.mark.parametrize("name", ["fsdp2", "fsdp1 hybrid", "stateless"])
def test_a_distributed_checkpoint_resumes_exactly(ranks, name):
    assert_identical(hosts.result(ranks, ("resumed", name)), hosts.result(ranks, name))
    assert_same_run(hosts.result(ranks, name), one_process(SPS if name == "stateless" else SPSAdam))


@pytest.mark.parametrize("name", ["fsdp2", "fsdp1 hybrid", "zero redundancy", "hsdp"])
def test_8_bit_state_stays_near_one_process_and_resumes(ranks, name):
    run, expected = hosts.result(ranks, ("int8 resumed", name)), one_process()
    if name != "hsdp":  # which goes on from two shards to four
        assert_identical(run, hosts.result(ranks, ("int8", name)))
    error, moved = (
        torch.cat([(expected["weights"][key] - other[key]).flatten() for key in other]).norm()
        for other in (run["weights"], expected["start"])
    )
    assert 0 < error < 0.025 * moved


@pytest.mark.parametrize("name", ["fsdp2", "tensor"])
def test_a_sharded_model_can_be_moved_and_cast_once_the_optimizer_exists(ranks, name):
    assert_identical(hosts.result(ranks, ("moved", name)), hosts.result(ranks, name))


@pytest.mark.parametrize("name", MISSED)
def test_a_missed_backward_is_refused_and_a_discarded_one_leaves_no_trace(ranks, name):
    assert_identical(hosts.result(ranks, ("missed", name)), hosts.result(ranks, name))


def test_a_distributed_checkpoint_resumes_on_another_mesh(ranks):
    assert_same_run(hosts.result(ranks, ("resumed", "hsdp")), one_process())


@pytest.mark.parametrize("resume", [False, True])
def test_zero_redundancy_optimizer_matches_one_process_across_a_save(ranks, resume):
    run = hosts.result(ranks, ("zero redundancy", resume))
    assert run["stepped"] < 0.7
    assert_same_run(run, one_process())


def test_an_overflow_on_one_rank_lowers_the_scale_on_all(ranks):
    assert_same_run(hosts.result(ranks, "overflow"), one_process())
    assert [results["overflow"]["scale"] for results in ranks] == [32.0] * 4


@pytest.mark.parametrize("target", hosts.TARGETS)
def test_trainer_under_hsdp_matches_the_plain_loop(ranks, target):
    run = hosts.result(ranks, ("trainer", target))
    assert run["held"] == run["stepped"] == 0.5
    assert run["teacher_held"] in (None, 0.5)
    assert_same_run(run, hosts.expected(target))


@pytest.mark.parametrize("target", hosts.TARGETS)
def test_trainer_under_tensor_parallelism_matches_the_plain_loop(ranks, target):
    from transformers import Trainer

    if not hasattr(Trainer, "_sync_replicated_trainable_parameters"):
        pytest.skip("this Trainer cannot train a model that was sharded in two ways when it was loaded")
    run = hosts.result(ranks, ("trainer tensor", target))
    assert run["stepped"] < 0.4
    assert_same_run(run, hosts.expected(target))
