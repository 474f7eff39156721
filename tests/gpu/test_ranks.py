"""DeepSpeed, FSDP2 and DDP on a card, each against one plain process on the same card.

NCCL takes one rank for each card, so two ranks share it over gloo. A rehearsal runs all of it on the CPU.
"""

import faulthandler
import gc
import os
import traceback
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from sps_triton import SPSAdam, SPSMuon, Teacher, stats
from tests import language
from tests.hosts import hosts
from tests.hosts.deepspeed.runs import import_deepspeed, weights_of
from tests.launch import on_ranks
from tests.matrices import problem

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
ON_THE_CARD = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0"), "DS_ACCELERATOR": "cuda"}
STEPS, SAVED_AT, MICRO_BATCHES = 6, 3, 4
OPTIONS = {"warmup_steps": 2, "weight_decay": 0.1, "eps": 1e-6}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# A share of the distance that the weights moved. In 16 bits a host rounds each sum of two gradients.
TOLERANCE = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 3e-2}
SCALE_POWER = 8
# About 25 ms.
STALL_CYCLES = 50_000_000

pytestmark = pytest.mark.skipif(not (CUDA or "SPS_REHEARSAL" in os.environ), reason="needs a GPU")


def network(precision="fp32"):
    """Its sizes are odd, so that shards are padded and misaligned, and one weight spans several chunks."""
    torch.manual_seed(0)
    layers = nn.Linear(7, 259), nn.Tanh(), nn.Linear(259, 261), nn.LayerNorm(261), nn.Linear(261, 5)
    return nn.Sequential(*layers).to(DTYPES[precision]).to(DEVICE, torch.float32)


def losses(model, step, precision, rank=0, ranks=1):
    """This rank's micro-batches, each with its own mean loss."""
    batch = torch.randn(MICRO_BATCHES, 16, 7, generator=torch.Generator().manual_seed(step))
    for inputs in batch.to(DEVICE, DTYPES[precision]).chunk(ranks)[rank]:
        yield 2 * nn.functional.cross_entropy(model(inputs).float(), inputs[:, :5].argmax(1))


def stall():
    """Hold the update back on its stream, so that another stream that does not wait reads old weights."""
    if CUDA:
        torch.cuda._sleep(STALL_CYCLES)


def plain_loop(model, forward, optimizer, precision, rank=0, ranks=1):
    for step in range(STEPS):
        for loss in losses(forward, step, precision, rank, ranks):
            optimizer.backward(loss * ranks / MICRO_BATCHES)
        stall()
        optimizer.step()
        optimizer.zero_grad()
    weights = {name: getattr(p, "_local_tensor", p).detach().cpu() for name, p in model.named_parameters()}
    return {"weights": weights, "stats": stats(optimizer)}


def one_process(precision):
    """In 16 bits the forward sees rounded master weights."""
    model = network(precision)

    def forward(inputs):
        rounded = {name: p.to(inputs.dtype) for name, p in model.named_parameters()}
        return torch.func.functional_call(model, rounded, inputs)

    return plain_loop(model, forward, SPSAdam(model.parameters(), **OPTIONS), precision)


def ddp():
    model = network()
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = SPSAdam(model.parameters(), **OPTIONS)
    return plain_loop(model, wrapped, optimizer, "fp32", dist.get_rank(), dist.get_world_size())


def fsdp2(precision):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    # `init_device_mesh` would make an NCCL group, which refuses two ranks on one card.
    model, mesh = network(precision), DeviceMesh.from_group(dist.group.WORLD, DEVICE)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(DTYPES[precision], torch.float32))
    optimizer = SPSAdam(model.parameters(), **OPTIONS)
    return plain_loop(model, model, optimizer, precision, dist.get_rank(), dist.get_world_size())


def zero_config(stage, offload):
    config = {"stage": stage, "reduce_bucket_size": 50_000, "overlap_comm": CUDA}
    if stage == 3:
        config |= {"sub_group_size": 10_000, "stage3_param_persistence_threshold": 0}
    for what in ("optimizer", "param")[: offload * (1 + (stage == 3))]:
        config[f"offload_{what}"] = {"device": "cpu", "pin_memory": CUDA}
    return config


def zero(stage, precision, offload):
    """The unbroken run, with that of an engine that resumed from its checkpoint."""
    share, folder = (dist.get_rank(), dist.get_world_size()), f"zero{stage}-{precision}-{offload}"

    def new_engine():
        model = network(precision)
        scale = {"initial_scale_power": SCALE_POWER + 1, "hysteresis": 1, "loss_scale_window": 4}
        config = {
            "train_micro_batch_size_per_gpu": 16,
            "gradient_accumulation_steps": MICRO_BATCHES // share[1],
            "optimizer": {"type": "SPSAdam", "params": dict(OPTIONS)},
            "zero_optimization": zero_config(stage, offload),
            "bf16": {"enabled": precision == "bf16"},
            "fp16": {"enabled": precision == "fp16", **scale},
        }
        return import_deepspeed().initialize(model=model, model_parameters=model.parameters(), config=config)[
            0
        ]

    def train(engine, steps, factor=1.0):
        for step in steps:
            for loss in losses(engine, step, precision, *share):
                engine.backward(factor * loss)
                if engine.is_gradient_accumulation_boundary():
                    stall()
                engine.step()

    def finish(engine):
        train(engine, range(SAVED_AT, STEPS))
        run = {"weights": {name: w.cpu() for name, w in weights_of(engine).items()}, "stats": stats(engine)}
        engine.destroy()
        return run

    engine = new_engine()
    if precision == "fp16":
        train(engine, [0], factor=1e9)  # it overflows, and must leave no trace
    train(engine, range(SAVED_AT))
    engine.save_checkpoint(folder)
    unbroken, engine = finish(engine), new_engine()
    engine.load_checkpoint(folder)
    return {**unbroken, "resumed": finish(engine)}


def muon(host, offload=False):
    """On a network whose matrices are so small that they are orthogonalised in fp32."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    model, share = problem.Network().to(DEVICE), (dist.get_rank(), dist.get_world_size())
    torch.backends.cudnn.allow_tf32 = False
    if isinstance(host, int):
        optimizer = {"type": "SPSMuon", "params": dict(problem.OPTIONS)}
        config = {
            "train_batch_size": share[1],
            "optimizer": optimizer,
            "zero_optimization": zero_config(host, offload),
        }
        engine = import_deepspeed().initialize(
            model=model, model_parameters=model.parameters(), config=config
        )[0]
        for step in range(problem.STEPS):
            engine.backward(problem.loss_of(engine, step, *share, device=DEVICE))
            engine.step()
        return {"weights": {name: w.cpu() for name, w in weights_of(engine).items()}, "stats": stats(engine)}
    if host == "fsdp2":
        wrapped = fully_shard(model, mesh=DeviceMesh.from_group(dist.group.WORLD, DEVICE))
    else:
        wrapped = nn.parallel.DistributedDataParallel(model)
    problem.train(wrapped, optimizer := SPSMuon(model, **problem.OPTIONS), range(problem.STEPS), *share)
    weights = {name: getattr(p, "_local_tensor", p).detach().cpu() for name, p in model.named_parameters()}
    return {"weights": weights, "stats": stats(optimizer)}


def trainer(args):
    if not CUDA:
        hosts.pretend_gpus()
    language.OPTIONS["backend"] = "auto"
    teacher = Teacher(language.teacher())
    run = hosts.train(hosts.trainer(teacher, args=args))
    places = {getattr(p, "ds_tensor", p).device.type for p in teacher.model.parameters()}
    return {**run, "teacher_on": places}


def trainer_over_zero(stage, offload=False):
    auto = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    return trainer({"deepspeed": {**auto, "zero_optimization": zero_config(stage, offload)}})


ZERO = {
    f"zero{stage}-{precision}{'-offload' * offload}": partial(zero, stage, precision, offload)
    for stage, precision, offload in product((1, 2, 3), DTYPES, (False, True))
    if not (offload and precision == "fp32")
}
FSDP2 = {f"fsdp2-{precision}": partial(fsdp2, precision) for precision in ("fp32", "bf16")}
LOOPS = {"ddp-fp32": ddp, **ZERO, **FSDP2}
MUON = {f"muon-{host}": partial(muon, host) for host in ("ddp", "fsdp2", 1, 2, 3)}
MUON |= {f"muon-{stage}-offload": partial(muon, stage, offload=True) for stage in (2, 3)}
TRAINERS = {
    "trainer-fsdp2": partial(trainer, {"fsdp": True, "fsdp_config": {"version": 2}}),
    **{f"trainer-zero{stage}": partial(trainer_over_zero, stage) for stage in (2, 3)},
    "trainer-zero3-offload": partial(trainer_over_zero, 3, offload=True),
}


def run_cases(folder):
    """Each result is a file of its own, so that a crash or a hang takes no earlier one with it."""
    os.environ["LOCAL_RANK"] = "0"  # the hosts take it for the card's number
    alone = os.environ["WORLD_SIZE"] == "1"
    if CUDA:
        torch.cuda.set_device(0)
    dist.init_process_group("nccl" if CUDA and alone else "gloo")
    import_deepspeed().init_distributed(dist.get_backend())
    gc.freeze()  # DeepSpeed collects garbage for each memory report
    faulthandler.enable()
    for name, case in (LOOPS | MUON | (TRAINERS if alone else {})).items():
        faulthandler.dump_traceback_later(90, exit=True)
        try:
            result = case()
        except Exception:
            result = traceback.format_exc()
        torch.save(result, Path(folder, f"{name}.{dist.get_rank()}"))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """A case's result on each rank. The first that is asked of a number of ranks launches them all."""
    folders, crashes = {}, {}

    def of(name, ranks):
        if ranks not in folders:
            folders[ranks] = tmp_path_factory.mktemp("ranks")
            try:
                on_ranks(run_cases, ranks, str(folders[ranks]), env=ON_THE_CARD if CUDA else {})
            except AssertionError as crash:
                crashes[ranks] = str(crash)
        files = [folders[ranks] / f"{name}.{rank}" for rank in range(ranks)]
        found = [torch.load(f, weights_only=False) if f.exists() else crashes[ranks] for f in files]
        for result in found:
            if isinstance(result, str):
                pytest.fail(result, pytrace=False)
        return found

    return of


def flat(weights):
    return torch.cat([value.flatten() for value in weights.values()])


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_host_gives_the_weights_of_one_process(results, ranks, name):
    runs, precision = results(name, ranks), name.split("-")[1]
    expected, tolerance = one_process(precision), TOLERANCE[precision]
    wanted = flat(expected["weights"])
    moved = (wanted - flat(network(precision).state_dict()).cpu()).norm()
    assert moved > 0.01
    whole = [run["weights"] for run in runs]
    if name in FSDP2:
        whole = [{key: torch.cat([shards[key] for shards in whole]) for key in whole[0]}]
    for weights in whole:
        assert torch.equal(flat(weights), flat(whole[0]))
        assert (flat(weights) - wanted).norm() <= tolerance * moved
    for run in runs:
        assert (run["stats"]["step"], run["stats"]["skipped"]) == (STEPS, precision == "fp16")
        for key in ("loss", "grad_norm", "step_size"):
            assert run["stats"][key] == pytest.approx(expected["stats"][key], rel=tolerance), key


@pytest.mark.parametrize("name", MUON)
@pytest.mark.parametrize("ranks", [1, 2])
def test_muon_gives_the_weights_of_one_process_on_the_cpu(results, ranks, name):
    run, *_ = runs = results(name, ranks)
    if "fsdp2" in name:
        run["weights"] = {key: torch.cat([each["weights"][key] for each in runs]) for key in run["weights"]}
    problem.assert_close(run, problem.one_process())


@pytest.mark.parametrize("name", ZERO)
@pytest.mark.parametrize("ranks", [1, 2])
def test_zero_resumes_bit_for_bit(results, ranks, name):
    for run in results(name, ranks):
        language.assert_identical(run["resumed"], run)
        assert run["resumed"]["stats"] == run["stats"]


@pytest.mark.parametrize("name", TRAINERS)
def test_the_trainer_and_its_teacher_over_a_sharding_host(results, name):
    (run,) = results(name, 1)
    assert run["wrapper"].startswith("FSDP" if "fsdp" in name else "DeepSpeed")
    assert run["teacher_on"] == {"cpu" if "offload" in name else DEVICE}
    language.assert_same_run(run, hosts.expected("teacher"), tolerance=1e-3)
