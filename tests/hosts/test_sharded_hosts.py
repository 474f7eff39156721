"""The Trainer and Accelerate under DDP, FSDP1, FSDP2 and HSDP, in real processes."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist

from sps_triton import SPS, SPSAdam, Teacher
from tests import language
from tests.hosts import hosts
from tests.language import OPTIONS, assert_identical, assert_same_run
from tests.launch import on_ranks

WRAPPERS = {
    "ddp": "DistributedDataParallel",
    "fsdp1": "FullyShardedDataParallel",
    "fsdp2": "FSDPLlamaForCausalLM",
}
FORMATS = ("FULL_STATE_DICT", "SHARDED_STATE_DICT")
EVALUATED = [(host, way) for host in ("at load", "fsdp2") for way in ("instance", "factory")]


def settings(host, args=None, **fsdp):
    if host == "ddp":
        return args or {}
    # FSDP1 can broadcast the first rank's weights only on a GPU.
    fsdp = {"version": int(host[-1]), "sync_module_states": False, **fsdp}
    return {"fsdp": True, "fsdp_config": fsdp, **(args or {})}


def trainer(host, target, args=None, fsdp=None, **given):
    return hosts.trainer(target, args=settings(host, args, **(fsdp or {})), **given)


def trained(*args, **options):
    return hosts.train(trainer(*args, **options))


def accelerator(host):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    hosts.reset()
    plugin = None
    if host != "ddp":
        options = {"use_orig_params": True} if host == "fsdp1" else {}
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=int(host[-1]), auto_wrap_policy="transformer_based_wrap", **options
        )
    return Accelerator(gradient_accumulation_steps=2, fsdp_plugin=plugin)


def accelerate_resumed(host, folder):
    unbroken = hosts.accelerate_loop(accelerator(host), "teacher", save_in=folder)
    dist.barrier()
    return {**hosts.accelerate_loop(accelerator(host), "teacher", resume=folder), "unbroken": unbroken}


def teacher_on_the_first_rank_alone(folder):
    made = trainer("fsdp2", Teacher(f"{folder}/teacher"))
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true")
    unbound = Teacher(f"{folder}/teacher").loss(language.collate(language.rows()))
    return {**hosts.train(made), "unbound": unbound.item()}


def groups_with_a_scheduler(host):
    network = language.model()
    optimizer = SPSAdam(hosts.decay_groups(network, 0.1), **OPTIONS)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 1 - t / 6)
    return trained(host, "zero", network=network, optimizers=(optimizer, scheduler))


def lora(host):
    return trained(host, "teacher", network=language.with_lora(language.model()))


def evaluated_first(folder, host, way):
    """`evaluate` shards the model, and under FSDP2 leaves the outermost parameters gathered."""
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    given = {"optimizer_cls_and_kwargs": (SPSAdam, OPTIONS)} if way == "factory" else {}
    if host == "at load":
        hosts.reset()
        grid = DistributedConfig(fsdp_size=2)
        given["network"] = AutoModelForCausalLM.from_pretrained(f"{folder}/student", distributed_config=grid)
    made = trainer("ddp" if host == "at load" else host, "zero", eval_dataset=language.rows(4), **given)
    made.evaluate()
    return hosts.train(made)


def on_two_ranks(folder):
    hosts.pretend_gpus()
    cases = {}
    for host in WRAPPERS:
        for target in hosts.TARGETS:
            cases["trainer", host, target] = partial(trained, host, target)
            cases["accelerate", host, target] = lambda h=host, t=target: hosts.accelerate_loop(
                accelerator(h), t
            )
        for form in FORMATS[: 1 if host == "ddp" else 2]:
            make = partial(trainer, host, "teacher", fsdp={"state_dict_type": form})
            cases["resumed", host, form] = partial(hosts.saved_and_resumed, f"{folder}/{host}{form}", make)
        cases["accelerate resumed", host] = partial(accelerate_resumed, host, f"{folder}/{host}")
        cases["groups", host] = partial(groups_with_a_scheduler, host)
    for host in ("fsdp1", "fsdp2"):
        make = partial(trainer, host, "zero", rule=SPS)
        cases["stateless", host] = partial(hosts.saved_and_resumed, f"{folder}/{host}SPS", make)
    cases.update({("evaluated", *case): partial(evaluated_first, folder, *case) for case in EVALUATED})
    cases["flat"] = partial(trained, "fsdp1", "teacher", fsdp={"use_orig_params": False})
    cases["checkpointed"] = partial(trained, "fsdp2", "column", fsdp={"activation_checkpointing": True})
    cases["bf16"] = partial(trained, "fsdp2", "teacher", {"bf16": True})
    cases["own counts"] = partial(trained, "ddp", "column", {"average_tokens_across_devices": False})
    cases["first rank alone"] = partial(teacher_on_the_first_rank_alone, folder)
    cases["lora"] = partial(lora, "fsdp2")
    return hosts.each(cases)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    language.teacher().save_pretrained(folder / "teacher")
    language.model().save_pretrained(folder / "student")
    return on_ranks(on_two_ranks, 2, str(folder))


def sharded(ranks, name, host):
    run = hosts.result(ranks, name)
    assert run["wrapper"] == WRAPPERS[host]
    for share in ("held", "stepped", "teacher_held"):
        assert run[share] is None or (run[share] < 0.6) == (host != "ddp"), share
    return run


@pytest.mark.parametrize("target", hosts.TARGETS)
@pytest.mark.parametrize("host", WRAPPERS)
class TestDefaultSettings:
    def test_trainer_matches_the_plain_loop(self, ranks, host, target):
        assert_same_run(sharded(ranks, ("trainer", host, target), host), hosts.expected(target))

    def test_accelerate_matches_the_plain_loop(self, ranks, host, target):
        run = sharded(ranks, ("accelerate", host, target), host)
        assert_same_run(run, hosts.expected_of_accelerate(target))


@pytest.mark.parametrize(("host", "form"), [(h, f) for h in WRAPPERS for f in FORMATS[: 1 + (h != "ddp")]])
def test_a_resumed_trainer_equals_an_unbroken_one(ranks, host, form):
    run = sharded(ranks, ("resumed", host, form), host)
    assert_identical(run, run["unbroken"])
    assert_same_run(run, hosts.expected_with_decay("teacher"))


@pytest.mark.parametrize(
    "name",
    [*(("accelerate resumed", h) for h in WRAPPERS), ("stateless", "fsdp1"), ("stateless", "fsdp2")],
    ids=str,
)
def test_other_resumed_runs_equal_unbroken_ones(ranks, name):
    run = sharded(ranks, name, name[1])
    assert_identical(run, run["unbroken"])


@pytest.mark.parametrize("host", WRAPPERS)
def test_the_users_groups_and_scheduler_survive_wrapping(ranks, host):
    assert_same_run(sharded(ranks, ("groups", host), host), hosts.expected_with_decay("zero"))


@pytest.mark.parametrize(
    ("name", "host", "target"),
    [
        ("flat", "fsdp1", "teacher"),
        ("checkpointed", "fsdp2", "column"),
        ("first rank alone", "fsdp2", "teacher"),
    ],
)
def test_other_fsdp_settings(ranks, name, host, target):
    assert_same_run(sharded(ranks, name, host), hosts.expected(target))


@pytest.mark.parametrize("case", EVALUATED, ids=str)
def test_an_evaluation_before_training_changes_nothing(ranks, case):
    run = hosts.result(ranks, ("evaluated", *case))
    assert run["stepped"] < 0.6
    assert_same_run(run, hosts.expected("zero"))


def test_a_teacher_that_no_host_places_has_its_weights_on_every_rank(ranks):
    wanted = language.token_mean(language.teacher(), language.rows()).item()
    assert [results["first rank alone"]["unbound"] for results in ranks] == pytest.approx([wanted] * 2, 1e-5)


def test_fsdp2_in_bf16(ranks):
    assert_same_run(sharded(ranks, "bf16", "fsdp2"), hosts.expected("teacher"), tolerance=0.05)


def test_ranks_that_count_their_own_tokens(ranks):
    def loss(network, examples):
        shares = [[e for i, e in enumerate(examples) if i // 2 % 2 == rank] for rank in (0, 1)]
        return sum(language.token_mean(network, share) for share in shares) / 2

    assert_same_run(sharded(ranks, "own counts", "ddp"), hosts.expected("column", loss=loss))


def test_lora_under_fsdp2(ranks):
    run = hosts.result(ranks, "lora")
    assert run["held"] < 0.7
    assert_same_run(run, language.plain_loop(language.with_lora(language.model()), language.teacher()))
