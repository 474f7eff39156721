"""The Trainer, Accelerate and a bare engine over DeepSpeed on two ranks, with each kind of target."""

import copy
from functools import partial

import pytest
import torch

from sps_triton import Teacher, stats
from sps_triton.optim import find_optimizer
from tests import language
from tests.hosts import hosts
from tests.hosts.deepspeed.runs import OFFLOAD, start
from tests.language import OPTIONS, assert_identical, assert_same_run
from tests.launch import on_ranks

pytest.importorskip("deepspeed")

AUTO = dict.fromkeys(
    ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"
)
ADAMS = dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")
WARMUP = {
    "type": "WarmupLR",
    "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto"),
}


def config(stage, zero=None, **blocks):
    zero = {
        "stage": stage,
        "reduce_bucket_size": 1000,
        "stage3_param_persistence_threshold": 0,
        **(zero or {}),
    }
    return copy.deepcopy({**AUTO, "zero_optimization": zero, **blocks})


def named(target, folder, **params):
    target = {"zero": 0.0, "teacher": {"teacher": f"{folder}/teacher"}, "column": {"column": "teacher_loss"}}[
        target
    ]
    return {"type": "SPSAdam", "params": {**ADAMS, **OPTIONS, "target": target, **params}}


def instance(stage, target, args=None, zero=None, **blocks):
    return hosts.trainer(target, args={"deepspeed": config(stage, zero, **blocks), **(args or {})})


def from_json(stage, target, folder, args=None, **params):
    args = {"deepspeed": config(stage, optimizer=named(target, folder, **params)), **(args or {})}
    return hosts.trainer(target, args=args, optimizers=(None, None))


def by_name():
    args = {"optim": "sps_adam", "optim_args": OPTIONS, "learning_rate": 0.5, "deepspeed": config(2)}
    return hosts.train(hosts.trainer(args=args, optimizers=(None, None)))


def adamw_config():
    blocks = {"optimizer": {"type": "AdamW", "params": ADAMS}, "scheduler": WARMUP}
    made = instance(2, "zero", {"learning_rate": 3e-4, "warmup_steps": 2}, **blocks)
    run = hosts.train(made)
    return {
        **run,
        "config": made.args.hf_deepspeed_config.config,
        "rates": [e["learning_rate"] for e in run["history"]],
    }


def auto_scheduler(folder):
    args = {"deepspeed": config(2, optimizer=named("zero", folder), scheduler=WARMUP), "warmup_steps": 2}
    return hosts.train(hosts.trainer(args=args, optimizers=(None, None)))


def twice():
    made = instance(2, "teacher", {"auto_find_batch_size": True})  # it lets train() build a second engine
    hosts.train(made)
    made.train()
    return hosts.outcome(made.model_wrapped, find_optimizer(made), [stats(made)])


def experts(stage):
    """The Trainer's one line over a config that works with its AdamW. Returns logits, and one process's."""
    from transformers import MixtralConfig, MixtralForCausalLM

    def mixtral():
        torch.manual_seed(0)
        sizes = {
            "hidden_size": 16,
            "intermediate_size": 24,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
        }
        vocabulary = language.model().config.vocab_size
        return MixtralForCausalLM(
            MixtralConfig(vocab_size=vocabulary, num_hidden_layers=1, num_local_experts=4, **sizes)
        )

    parallel = {"enabled": True, "autoep_size": 2, "use_grouped_mm": False}
    settings = config(stage, optimizer={"type": "AdamW", "params": ADAMS}, expert_parallel=parallel)
    made = hosts.trainer(network=mixtral(), args={"deepspeed": settings, "weight_decay": 0.1})
    made.train()
    whole = mixtral()
    language.plain_loop(whole, None, groups=hosts.decay_groups(whole, 0.1))
    tokens = language.collate(language.rows()[:2])["input_ids"]
    with torch.no_grad():
        return [network(tokens).logits for network in (made.model_wrapped, whole, mixtral())]


def accelerate(stage, target, folder=None):
    from accelerate import Accelerator
    from accelerate.utils import DeepSpeedPlugin, DummyOptim

    hosts.reset()
    settings = config(stage, **({"optimizer": named(target, folder)} if folder else {}))
    accelerator = Accelerator(gradient_accumulation_steps=2, deepspeed_plugin=DeepSpeedPlugin(settings))
    network = language.model()
    optimizer = DummyOptim(network.parameters()) if folder else None
    return hosts.accelerate_loop(accelerator, target, network=network, optimizer=optimizer)


def bare_engine(target, folder):
    import deepspeed

    hosts.reset()
    network, rank, history = language.model(), torch.distributed.get_rank(), []
    settings = config(
        3, optimizer=named(target, folder), train_micro_batch_size_per_gpu=2, gradient_accumulation_steps=2
    )
    del settings["gradient_clipping"]
    engine = deepspeed.initialize(model=network, model_parameters=network.parameters(), config=settings)[0]
    data = list(hosts.data_and_target(target)[0])
    for first in [*range(0, language.EXAMPLES, 4)] * language.EPOCHS:
        if first == 16:
            continue
        engine.backward(engine(**language.collate(data[first + 2 * rank :][:2])).loss)
        engine.step()
        history += [stats(engine)] * (first % 8 > 0)
    return hosts.outcome(engine, find_optimizer(engine), history)


def on_two_ranks(folder):
    start()
    hosts.pretend_gpus()
    cases = {}
    for stage, target in [
        (1, "zero"),
        (2, "teacher"),
        (2, "column"),
        (3, "zero"),
        (3, "teacher"),
        (3, "column"),
    ]:
        cases["instance", stage, target] = lambda s=stage, t=target: hosts.train(instance(s, t))
    for stage, target in zip((0, 3, 2), hosts.TARGETS, strict=True):
        cases["json", stage, target] = lambda s=stage, t=target: hosts.train(from_json(s, t, folder))
        cases["accelerate", target] = partial(accelerate, 2, target)
        cases["dummy", target] = partial(accelerate, 3, target, folder)
    for target in ("teacher", "column"):
        cases["engine", target] = partial(bare_engine, target, folder)
    cases["offload"] = lambda: hosts.train(instance(2, "zero", zero=OFFLOAD))
    cases["bf16", "column"] = lambda: hosts.train(
        instance(2, "column", {"bf16": True}, bf16={"enabled": "auto"})
    )
    cases["bf16", "teacher"] = lambda: hosts.train(
        instance(3, Teacher(f"{folder}/teacher"), {"bf16": True}, bf16={"enabled": "auto"})
    )
    cases["explicit"] = lambda: hosts.train(from_json(2, "zero", folder, lr=0.5, betas=[0.5, 0.9]))
    cases["rate", "json"] = lambda: hosts.train(from_json(2, "zero", folder, {"learning_rate": 0.5}))
    cases["rate", "name"] = by_name
    cases["adamw config"] = adamw_config
    cases["auto scheduler"] = partial(auto_scheduler, folder)
    cases["twice"] = twice
    cases["resumed"] = partial(hosts.saved_and_resumed, f"{folder}/run", partial(instance, 3, "teacher"))
    cases["experts"] = partial(experts, 2)  # last, since DeepSpeed keeps their process groups in globals
    return hosts.each(cases)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    language.teacher().save_pretrained(folder / "teacher")
    return on_ranks(on_two_ranks, 2, str(folder))


def sharded(ranks, name, stage):
    run = hosts.result(ranks, name)
    assert run["wrapper"] == "DeepSpeedEngine"
    assert (run["stepped"] < 0.6, run["held"] < 0.6) == (stage > 0, stage == 3)
    assert run["teacher_held"] is None or (run["teacher_held"] < 0.6) == (stage == 3)
    return run


def test_trainer_with_an_instance_or_a_named_optimizer_matches_the_plain_loop(ranks):
    names = [name for name in ranks[0] if name[0] in ("instance", "json")]
    assert len(names) == 9
    for name in names:
        assert_same_run(sharded(ranks, name, name[1]), hosts.expected(name[2]))


@pytest.mark.parametrize("target", hosts.TARGETS)
@pytest.mark.parametrize(("how", "stage"), [("accelerate", 2), ("dummy", 3)])
def test_accelerate_matches_the_plain_loop(ranks, how, stage, target):
    assert_same_run(sharded(ranks, (how, target), stage), hosts.expected_of_accelerate(target))


@pytest.mark.parametrize("target", ["teacher", "column"])
def test_a_bare_engine_takes_its_target_from_the_json(ranks, target):
    expected = hosts.expected(target, loss=language.mean_of_means(2), schedule=lambda _: 1.0, examples=16)
    assert_same_run(sharded(ranks, ("engine", target), 3), expected)


def test_offload_keeps_our_optimizer(ranks):
    assert_same_run(sharded(ranks, "offload", 2), hosts.expected("zero"))


@pytest.mark.parametrize("target", ["teacher", "column"])
def test_bf16(ranks, target):
    run, expected = hosts.result(ranks, ("bf16", target)), hosts.expected(target)
    assert_same_run(run, expected, tolerance=0.05)
    if target == "column":  # the Trainer casts a batch's floats to bf16, and the column must escape that
        assert run["history"][0]["target"] == pytest.approx(expected["history"][0]["target"], 1e-6)


def test_values_in_the_json_need_not_equal_the_trainers_for_adam(ranks):
    assert_same_run(hosts.result(ranks, "explicit"), hosts.expected("zero", lr=0.5, betas=(0.5, 0.9)))


@pytest.mark.parametrize("way", ["json", "name"])
def test_the_trainers_rate_multiplies_the_step_of_a_named_optimizer(ranks, way):
    assert_same_run(sharded(ranks, ("rate", way), 2), hosts.expected("zero", lr=0.5))


def test_an_adamw_config_is_left_in_and_its_schedule_peaks_at_one(ranks):
    run = hosts.result(ranks, "adamw config")
    assert run["rates"][-1] == 1.0
    assert_identical(run, hosts.result(ranks, "auto scheduler"))
    assert run["config"]["optimizer"]["type"] == "AdamW"
    assert run["config"]["scheduler"]["params"]["warmup_max_lr"] == 3e-4


def test_the_trainers_one_line_trains_the_experts_of_autoep(ranks):
    for rank in ranks:
        assert not isinstance(rank["experts"], str), rank["experts"]
        found, expected, start = rank["experts"]
        assert (found - expected).norm() < 1e-3 * (expected - start).norm()


def test_a_second_train_starts_a_new_optimizer(ranks):
    network, taught = language.model(), language.teacher()
    start = language.plain_loop(network, taught)["start"]
    expected = language.plain_loop(network, taught)
    assert_same_run(
        hosts.result(ranks, "twice"), {**expected, "start": start, "history": expected["history"][-1:]}
    )


def test_a_resumed_run_equals_an_unbroken_one(ranks):
    run = hosts.result(ranks, "resumed")
    assert_identical(run, run["unbroken"])
    assert_same_run(run, hosts.expected_with_decay("teacher"))
