"""SPSMuon under each way of spreading a model over ranks, against one process."""

import copy
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from sps_triton import SPSMuon, Teacher, stats
from sps_triton.matrices import polar, schedule
from tests import language
from tests.hosts import hosts
from tests.hosts.deepspeed import runs
from tests.hosts.deepspeed.rounds import build_aio
from tests.launch import on_ranks
from tests.matrices.problem import OPTIONS, STEPS, Network, assert_close, loss_of, one_process, train

MATRICES = 12
done = []


def prepare():
    """Small buckets, so that there are several rounds and legs, and a count of this rank's matrices."""
    schedule.BUCKET, orthogonalise = 150, polar.orthogonalise
    polar.orthogonalise = lambda batch, *rest: (done.append(len(batch)), orthogonalise(batch, *rest))


def finish(model, optimizer, steps=range(STEPS), data=None):
    done.clear()
    train(model, optimizer, steps, *(data or (dist.get_rank(), dist.get_world_size())))
    return outcome(model, optimizer)


def outcome(model, optimizer):
    return {
        "weights": hosts.outcome(model, optimizer, [], model)["weights"],
        "stats": stats(optimizer),
        "done": sum(done),
    }


def ddp():
    model = Network()
    return finish(nn.parallel.DistributedDataParallel(model), SPSMuon(model, **OPTIONS))


def redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.parallel.DistributedDataParallel(Network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), SPSMuon, model=model, **OPTIONS)
    done.clear()
    for step in range(STEPS):
        (loss := loss_of(model, step, dist.get_rank(), dist.get_world_size())).backward()
        optimizer.step(loss=loss)
        optimizer.zero_grad()
    return outcome(model, optimizer.optim)


def joined():
    """All ranks have the whole batch, and the first runs out of them early."""
    model = nn.parallel.DistributedDataParallel(Network())
    optimizer = SPSMuon(model, **OPTIONS)
    with model.join(divide_by_initial_world_size=False):
        train(model, optimizer, range(2 if dist.get_rank() else 1))
    return finish(model, optimizer, range(2, STEPS)) | {"done": None}


def sharded(mesh=None, **how):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    names = None if mesh is None else ("copies", "shards")
    mesh, model = init_device_mesh("cpu", mesh or (dist.get_world_size(),), mesh_dim_names=names), Network()
    for module in (model.twins, model):
        fully_shard(module, mesh=mesh, **how)
    return model, SPSMuon(model, **OPTIONS)


def by_columns():
    from torch.distributed.tensor import Shard

    return finish(
        *sharded(shard_placement_fn=lambda p: Shard(1) if p.ndim > 1 and p.shape[1] % 4 == 0 else None)
    )


def with_tensor_parallelism():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor")), Network()
    parallelize_module(model, mesh["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fully_shard(model, mesh=mesh["data"])
    return finish(model, SPSMuon(model, **OPTIONS), data=(dist.get_rank() // 2, 2)) | {"done": None}


def resharded(folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    finish(*(first := sharded()), range(2))
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder)
    second = sharded((2, 2))
    dcp.load(state := dict(zip("mo", get_state_dict(*second), strict=True)), checkpoint_id=folder)
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    return finish(*second, range(2, STEPS)) | {"done": None}


def fsdp1(use_orig_params=True):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(
        Network(), use_orig_params=use_orig_params, device_id=torch.device("cpu")
    )
    return finish(model, SPSMuon(model, **OPTIONS))


TORCH = {
    "ddp": ddp,
    "zero-redundancy": redundancy,
    "join": joined,
    "fsdp2": lambda: finish(*sharded()),
    "hsdp": lambda: finish(*sharded((2, 2))),
    "fsdp2-by-columns": by_columns,
    "fsdp2-and-tensor-parallel": with_tensor_parallelism,
    "fsdp1": fsdp1,
}


def under_torch(folder):
    dist.init_process_group("gloo")
    prepare()
    flat = partial(runs.error_of, fsdp1, use_orig_params=False)
    return hosts.each({**TORCH, "resharded": partial(resharded, folder), "flat": flat})


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory):
    return on_ranks(under_torch, 4, str(tmp_path_factory.mktemp("saved")), timeout=200)


def assert_one_process(ranks, name, tolerance=1e-4):
    assert_close(hosts.result(ranks, name), one_process(), tolerance)
    if (counts := [each[name]["done"] for each in ranks]) != [None] * len(ranks):
        assert sum(counts) == MATRICES * STEPS and max(counts) < sum(counts)


@pytest.mark.parametrize("name", [*TORCH, "resharded"])
def test_torchs_parallelism_gives_one_process_and_each_matrix_one_owner(four_ranks, name):
    assert_one_process(four_ranks, name)


def test_flat_parameters_are_refused_by_name(four_ranks):
    assert all("use_orig_params=False" in each["flat"] for each in four_ranks)


ZERO = {
    name: replace(case, rule="SPSMuon", accumulation=1, params=OPTIONS | {"fresh": True})
    for name, case in runs.WRAPPERS.items()
}
ZERO["zero2-fp32"], ZERO["zero3-fp32"] = (replace(ZERO["zero1"], stage=stage) for stage in (2, 3))


def engine_for(case, given=False):
    model, config = Network(), case.config()
    if given:
        del config["optimizer"]
        return runs.engine_for(case, model, config=config, optimizer=case.optimizer(model))
    return runs.engine_for(case, model, lambda model: model.parameters())


def through(engine, steps=range(STEPS)):
    """In 16 bits all ranks have the whole batch, since Muon magnifies the rounding of a sum over them."""
    done.clear()
    share = (0, 1) if engine.bfloat16_enabled() else (dist.get_rank(), dist.get_world_size())
    for step in steps:
        engine.backward(loss_of(engine, step, *share))
        engine.step()
    state = engine._polyak_binding.optimizer.state.values()
    kept = torch.tensor(sum(tensor.numel() for each in state for tensor in each.values()))
    dist.all_reduce(kept)
    return {**runs.outcome(engine), "done": sum(done), "kept": int(kept)}


def resumed(case, folder, given=False):
    through(engine := engine_for(case, given), range(2))
    engine.save_checkpoint(folder, "tag")
    (second := engine_for(case, given)).load_checkpoint(folder)
    return {**through(second, range(2, STEPS)), "unbroken": through(engine, range(2, STEPS))}


def trainer(how, args):
    network, teacher = language.model(), Teacher(language.teacher())
    options = {"target": teacher, **language.OPTIONS}
    if how == "instance":
        given = {"optimizers": (SPSMuon(network, **options), None)}
    else:
        given = {"optimizer_cls_and_kwargs": (SPSMuon, options)}
    return hosts.trainer(teacher, network=network, args=args, **given)


def trained_and_resumed(folder, how, **args):
    return hosts.saved_and_resumed(folder, lambda more: trainer(how, copy.deepcopy(args | more)))


AUTO = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
TRAINERS = {
    "trainer-ddp": ("factory", {}),
    "trainer-fsdp2": ("instance", {"fsdp": True, "fsdp_config": {"version": 2}}),
    "trainer-fsdp1": ("factory", {"fsdp": True, "fsdp_config": {"version": 1, "sync_module_states": False}}),
    "trainer-zero2": ("factory", {"deepspeed": {**AUTO, "zero_optimization": {"stage": 2}}}),
    "trainer-zero3": ("instance", {"deepspeed": {**AUTO, "zero_optimization": {"stage": 3}}}),
}
INT8 = replace(ZERO["zero2-fp32"], params=OPTIONS | {"state_dtype": "int8"})
RESUMED = {
    "zero2": (ZERO["zero2-fp32"], False),
    "zero3": (ZERO["zero3-fp32"], False),
    "given": (ZERO["zero2"], True),
    "int8": (INT8, False),
    "int8-given": (INT8, True),
}


def under_hosts(folder):
    runs.start()
    prepare()
    cases = {name: lambda case=case: through(engine_for(case)) for name, case in ZERO.items()}
    cases["given"] = lambda: through(engine_for(ZERO["zero2-fp32"], given=True))
    for name, (case, given) in RESUMED.items():
        cases[f"resumed-{name}"] = partial(resumed, case, f"{folder}/{name}", given)
    results = hosts.each(cases)
    hosts.pretend_gpus()
    return results | hosts.each(
        {
            name: partial(trained_and_resumed, f"{folder}/{name}", how, **args)
            for name, (how, args) in TRAINERS.items()
        }
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("zero")


@pytest.fixture(scope="module")
def two_ranks(folder):
    return on_ranks(under_hosts, 2, str(folder), timeout=300)


@pytest.mark.parametrize(
    "name", [*(name for name, case in ZERO.items() if case.precision == "fp32"), "given"]
)
def test_zero_gives_one_process_and_each_matrix_one_owner(two_ranks, name):
    assert_one_process(two_ranks, name)


@pytest.mark.parametrize("name", [name for name, case in ZERO.items() if case.precision == "bf16"])
def test_each_16_bit_wrapper_gives_one_process_with_master_weights(two_ranks, name):
    model = Network().bfloat16().float()
    optimizer = SPSMuon(model, **OPTIONS)

    class Rounded(nn.Module):
        parameters = model.parameters

        def forward(self, ids):
            return torch.func.functional_call(
                model, {n: p.bfloat16() for n, p in model.named_parameters()}, ids
            )

    train(Rounded(), optimizer)
    assert_close(hosts.result(two_ranks, name), {"weights": model.state_dict(), "stats": stats(optimizer)})


@pytest.mark.parametrize("name", ["zero1", "zero3-fp32"])
def test_zero_keeps_one_number_for_a_matrixs_weight(two_ranks, name):
    model = Network()
    train(model, optimizer := SPSMuon(model), range(1))
    wanted = sum(tensor.numel() for each in optimizer.state.values() for tensor in each.values())
    assert wanted <= two_ranks[0][name]["kept"] < 1.03 * wanted  # ZeRO pads


@pytest.mark.parametrize("name", RESUMED)
def test_zero_resumes_bit_for_bit(two_ranks, name):
    run = hosts.result(two_ranks, f"resumed-{name}")
    runs.assert_same(run, run["unbroken"])


def convert_and_go_on(folder):
    from deepspeed.checkpoint import ds_to_universal

    runs.start()
    results = {}
    for name in ("zero2", "zero3"):
        sys.argv[1:] = [f"--input_folder={folder}/{name}/tag", f"--output_folder={folder}/{name}/universal"]
        sys.argv += ["--num_extract_workers=1", "--num_merge_workers=1", "--inject_missing_state"]
        ds_to_universal.main(ds_to_universal.parse_arguments())
        engine = engine_for(replace(RESUMED[name][0], extra={"checkpoint": {"load_universal": True}}))
        engine.load_checkpoint(f"{folder}/{name}", "universal")
        results[name] = through(engine, range(2, STEPS))
    return results


def test_a_universal_checkpoint_goes_on_with_another_number_of_ranks(two_ranks, folder):
    build_aio()
    for run in on_ranks(convert_and_go_on, 1, str(folder))[0].values():
        assert_close(run, one_process())


@pytest.mark.parametrize("name", TRAINERS)
def test_the_trainer_with_a_teacher_gives_one_process_and_resumes(two_ranks, name):
    network = language.model()
    groups = hosts.decay_groups(network, 0.1)
    expected = language.plain_loop(
        network, language.teacher(), groups=groups, rule=SPSMuon, model=network, eps=1e-3
    )
    run = hosts.result(two_ranks, name)
    language.assert_same_run(run["unbroken"], expected, 1e-3)
    language.assert_identical(run, run["unbroken"])
