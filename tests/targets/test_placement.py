"""Where a teacher is put, beside a student under AutoTP, ZeRO-3 and FSDP on two ranks."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sps_triton import SPSAdam, Teacher, score
from sps_triton.targets.teachers.placement import Fsdp, placement_like
from tests import language
from tests.hosts import hosts
from tests.hosts.deepspeed.runs import start
from tests.hosts.test_over_deepspeed import config
from tests.hosts.test_sharded_hosts import settings
from tests.language import assert_same_run
from tests.launch import on_ranks

BATCH = language.collate(language.rows(4))
TP = {"tensor_parallel": {"autotp_size": 2}}
OFFLOAD = {"offload_param": {"device": "cpu", "pin_memory": False}}
UNDER_TP = [(2, "teacher"), (2, "column"), (3, "teacher"), (3, "column"), (3, "tied"), (3, "tied name")]


def tied():
    return language.model(seed=5, tie_word_embeddings=True).eval()


def held(teacher):
    return hosts.elements(teacher.model.parameters()) / language.model().num_parameters()


def under_autotp(stage, target, folder):
    hosts.reset()
    target = {"tied": Teacher(tied()), "tied name": Teacher(f"{folder}/tied")}.get(target, target)
    data, target = hosts.data_and_target(target)
    network = language.model()
    args = hosts.arguments(data_ranks=1, deepspeed=config(stage, **TP))
    made = hosts.trainer(target, network=network, args=args, train_dataset=data)
    made.train()
    history = [entry for entry in made.state.log_history if "step_size" in entry]
    return {
        "history": history,
        "split": made.model_wrapped.autotp_size(),
        "held": isinstance(target, Teacher) and held(target),
    }


def bare_engine(teacher, zero=None, **blocks):
    """The teacher's share on this rank, and its loss, once a ZeRO-3 student has run."""
    import deepspeed

    network = language.model()
    blocks = config(
        3,
        zero,
        train_micro_batch_size_per_gpu=4,
        gradient_accumulation_steps=1,
        gradient_clipping=0,
        **blocks,
    )
    optimizer = SPSAdam(network.parameters(), target=teacher, **language.OPTIONS)
    engine = deepspeed.initialize(model=network, optimizer=optimizer, config=blocks)[0]
    engine.backward(engine(**BATCH).loss)
    return {"held": held(teacher), "loss": teacher.loss(BATCH).item()}


def moves(name):
    """The largest share of the teacher that is whole when it is moved, which a CPU shows in no other way."""
    hosts.reset()
    teacher, whole, to = Teacher(name or language.teacher()), [], torch.nn.Module.to

    def spy(module, *args, **kwargs):
        if not any(p.requires_grad for p in module.parameters()):
            whole.append(sum(p.numel() for p in module.parameters()))
        return to(module, *args, **kwargs)

    with mock.patch.object(torch.nn.Module, "to", spy):
        run = bare_engine(teacher, OFFLOAD)
    return {**run, "whole": whole, "offload": teacher.model.zero_offload_param().device}


def under_trainer(teacher, args):
    from transformers.integrations import is_deepspeed_zero3_enabled

    hosts.reset()
    run = hosts.train(made := hosts.trainer(teacher, args=args))
    dtypes = {p.dtype for p in teacher.model.parameters()}
    return {**run, "dtypes": dtypes, "zero3": is_deepspeed_zero3_enabled() and made.is_deepspeed_enabled}


def unbound_beside_zero3(folder):
    from datasets import Dataset

    _alive = hosts.arguments(deepspeed=config(3))
    record = score(Dataset.from_list(language.rows(1)), f"{folder}/teacher")[0]["teacher_loss"]
    return {"loss": Teacher(f"{folder}/teacher").loss(BATCH).item(), "scored": record[1] / record[2]}


def fsdp_offload():
    from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel

    hosts.reset()
    student = FullyShardedDataParallel(
        language.model(), cpu_offload=CPUOffload(False), device_id=torch.device("cpu")
    )
    before = placement_like(student, None)
    student.cpu_offload = CPUOffload(True)  # FSDP1 pins memory for this, which needs a GPU
    teacher = Teacher(language.teacher())
    teacher.follow(student, None)
    policy = teacher.model._get_fsdp_state()._fsdp_param_group.offload_policy
    found = isinstance(before, Fsdp), before.offload, type(policy).__name__
    return {"found": found, "loss": teacher.loss(BATCH).item()}


def on_two_ranks(folder):
    start()
    hosts.pretend_gpus()
    name, bf16 = f"{folder}/teacher", {"bf16": True, "deepspeed": config(3, bf16={"enabled": "auto"})}
    cases = {
        ("moves", "module"): partial(moves, None),
        ("moves", "name"): partial(moves, name),
        ("cpu", "zero3"): partial(under_trainer, Teacher(name, device_map="cpu"), {"deepspeed": config(3)}),
        ("cpu", "fsdp2"): partial(under_trainer, Teacher(name, device_map="cpu"), settings("fsdp2")),
        ("float32", "name"): partial(under_trainer, Teacher(name, dtype=torch.float32), bf16),
        ("float32", "module"): partial(under_trainer, Teacher(language.teacher(), dtype=torch.float32), bf16),
        "cast": partial(under_trainer, Teacher(language.teacher()), bf16),
        "unbound": partial(unbound_beside_zero3, folder),
        "headless": lambda: bare_engine(Teacher(f"{folder}/headless")),
        "fsdp offload": fsdp_offload,
        # DeepSpeed keeps tensor parallelism for the rest of the process.
        "bare tp": lambda: hosts.reset() or bare_engine(Teacher(tied()), **TP),
        **{("tp", *case): partial(under_autotp, *case, folder) for case in UNDER_TP},
    }
    results = hosts.each(cases)
    dist.barrier()
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("placement")
    language.teacher().save_pretrained(folder / "teacher")
    language.teacher().model.save_pretrained(folder / "headless")
    tied().save_pretrained(folder / "tied")
    return on_ranks(on_two_ranks, 2, str(folder))


def runs(ranks, name):
    for results in ranks:
        assert not isinstance(results[name], str), results[name]
        yield results[name]


def loss_of(network, examples=4):
    return pytest.approx(language.token_mean(network, language.rows(examples)).item(), 1e-5)


@pytest.mark.parametrize(("stage", "target"), UNDER_TP)
def test_the_trainer_under_autotp_matches_the_plain_loop(ranks, stage, target):
    expected = language.plain_loop(language.model(), tied() if "tied" in target else language.teacher())
    for run in runs(ranks, ("tp", stage, target)):
        assert run["split"] == 2
        assert target == "column" or (run["held"] < 0.6) == (stage == 3)
        for name in ("target", "grad_norm", "step_size"):
            found, wanted = ([step[name] for step in side["history"]] for side in (run, expected))
            assert found == pytest.approx(wanted, 2e-4)


def test_a_bare_engine_under_autotp(ranks):
    for run in runs(ranks, "bare tp"):
        assert run["loss"] == loss_of(tied()) and run["held"] < 0.6


@pytest.mark.parametrize("given", ["module", "name"])
def test_a_zero3_teacher_is_sharded_before_it_moves_and_offloaded_like_its_student(ranks, given):
    for run in runs(ranks, ("moves", given)):
        assert set(run["whole"]) == {0} and run["held"] < 0.6
        assert (run["offload"], run["loss"]) == ("cpu", loss_of(language.teacher()))


def test_a_teacher_under_fsdp_is_offloaded_like_its_student(ranks):
    for run in runs(ranks, "fsdp offload"):
        assert run == {"found": (True, False, "CPUOffloadPolicy"), "loss": loss_of(language.teacher())}


@pytest.mark.parametrize("host", ["zero3", "fsdp2"])
def test_a_teacher_with_a_device_map_is_not_sharded(ranks, host):
    for run in runs(ranks, ("cpu", host)):
        assert run["teacher_held"] == 1 and run["held"] < 0.6 and run["zero3"] == (host == "zero3")
        assert_same_run(run, hosts.expected("teacher"))


@pytest.mark.parametrize("name", [("float32", "name"), ("float32", "module"), "cast"], ids=str)
def test_a_zero3_teacher_has_its_own_type_or_else_the_students(ranks, name):
    for run in runs(ranks, name):
        assert run["dtypes"] == {torch.bfloat16 if name == "cast" else torch.float32}
        assert run["teacher_held"] < 0.6 and run["zero3"]
        wanted = hosts.expected("teacher")["history"][0]["target"]
        assert run["history"][0]["target"] == pytest.approx(wanted, 0.02 if name == "cast" else 1e-5)


def test_a_teacher_without_a_student_is_whole_in_a_process_that_has_zero3_arguments(ranks):
    for run in runs(ranks, "unbound"):
        assert run == {"loss": loss_of(language.teacher()), "scored": loss_of(language.teacher(), 1)}


def test_missing_weights_are_refused_under_zero3_too(ranks):
    assert all("has no trained lm_head" in results["headless"] for results in ranks)


@pytest.mark.parametrize(("options", "device"), [({}, "meta"), ({"device_map": "cpu"}, "cpu")])
def test_only_a_teacher_without_a_device_map_follows_its_student_or_its_batch(tmp_path, options, device):
    language.teacher().save_pretrained(tmp_path)
    bound, unbound = (Teacher(tmp_path, **options) for _ in range(2))
    bound.follow(language.model().to("meta"), None)  # the one other device that every machine has
    # A tensor on that device has nothing to copy to the CPU, and no autocast.
    batch = {"labels": mock.Mock(torch.Tensor, device=torch.device("meta"))}
    with mock.patch("torch.autocast"), unbound.running(batch):
        assert batch["labels"].to.call_args[0][0].type == device
    assert (bound.model.device.type, unbound.model.device.type) == (device, device)
