"""Training loops as people write them: each gives the right weights, or an error that says what to change."""

import json
import re
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sps_triton
from sps_triton.hosts.deepspeed import modes
from tests.hosts.deepspeed.rounds import launch
from tests.hosts.deepspeed.runs import (
    WRAPPERS,
    Case,
    assert_matches,
    batch,
    criterion,
    distance,
    engine_for,
    error_of,
    micro_batches,
    my_batches,
    network,
    one_process,
    outcome,
    run,
    train,
    weights_of,
)
from tests.launch import ROOT

ADAMW = {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}


def target_of(inputs):
    return inputs.float().square().mean()


def with_targets(engine, inputs, labels, divisor=1, **keywords):
    sps_triton.set_target(engine, target_of(inputs) / divisor)
    return engine.backward(criterion(engine(inputs), labels) / divisor, **keywords)


def divided_by_the_script(engine, inputs, labels):
    with_targets(engine, inputs, labels, Case.accumulation, scale_wrt_gas=False)


def past_the_engines_forward(engine, inputs, labels):
    sps_triton.set_target(engine, target_of(inputs))
    engine.backward(loss=criterion(engine.module(inputs), labels))


def with_clipping_left_in(engine, inputs, labels):
    with_targets(engine, inputs, labels)
    torch.nn.utils.clip_grad_norm_(engine.module.parameters(), 0.01)


def recomputed(engine, inputs, labels):
    sps_triton.set_target(engine, target_of(inputs))
    engine.backward(criterion(checkpoint(engine, inputs.requires_grad_(), use_reentrant=True), labels))


LOOPS = [with_targets, divided_by_the_script, past_the_engines_forward, with_clipping_left_in, recomputed]


def looped(case, backward):
    engine = engine_for(case)
    for step in range(case.steps):
        for inputs, labels in my_batches(engine, case, step):
            backward(engine, inputs, labels)
            engine.step()
    return outcome(engine)


def after_an_abandoned_backward(case, whose):
    """A batch is backpropagated, `zero_grad` is called, and the loop goes on to the next without a step."""
    engine = engine_for(case)
    inputs, labels = my_batches(engine, case, 0)[0]
    engine.backward(criterion(engine(inputs), labels))
    if whose:
        (engine if whose == "engine" else getattr(engine, whose)).zero_grad()
    return outcome(train(engine, case, [0]))


def after_a_dry_run(case):
    engine = engine_for(case)
    inputs, labels = my_batches(engine, case, 9)[0]
    criterion(engine.module(inputs), labels).backward()
    engine.optimizer.zero_grad()
    return outcome(train(engine, case))


def misuse(case):
    """The errors of a step with no backward and of one with a direct backward, and what they changed."""
    engine = engine_for(case)
    before = {"weights": weights_of(engine)}
    inputs, labels = my_batches(engine, case, 0)[0]
    errors = [error_of(engine.step), error_of(engine.backward, engine(inputs))]

    def mixed():
        criterion(engine(inputs), labels).backward()
        engine.backward(criterion(engine(inputs), labels))
        engine.step()

    return [*errors, error_of(mixed)], distance(before, {"weights": weights_of(engine)})


def skip_reported(check):
    case = Case(precision="bf16", extra={"bf16": {"enabled": True, "check_grad_overflow": check}})
    return train(engine_for(case), case, range(2), lambda loss, step: loss / step).skipped_steps


def refusal(extra, optimizer=None):
    model = network()
    arguments = {"optimizer": optimizer(model.parameters())} if optimizer else {}
    return error_of(engine_for, Case(extra=extra), model, **arguments)


def local_optimizer(parameters):
    return sps_triton.SPS(parameters, process_group="local")


def adam_sized_scheduler(name, arguments, how):
    """The error, and how far the weights moved."""
    from deepspeed.runtime import lr_schedules

    def build(optimizer):
        return getattr(lr_schedules, name)(optimizer, **arguments)

    model, config = network(), Case().config()
    del config["optimizer"]
    optimizer = sps_triton.SPSAdam(model.parameters())
    given = {"factory": lambda: build, "instance": lambda: build(optimizer), "assigned": lambda: None}[how]()
    engine = engine_for(Case(), model, config=config, optimizer=optimizer, lr_scheduler=given)
    engine.lr_scheduler = engine.lr_scheduler or build(optimizer)
    return error_of(train, engine, Case()), distance({"weights": weights_of(engine)}, one_process(Case(), []))


def new_mode(key, value):
    """As if DeepSpeed had just introduced `key`, which for a script's own key it has not."""
    with mock.patch.dict(modes.KNOWN, {"": modes.KNOWN[""].replace(key, "")}):
        return error_of(engine_for, Case(extra={key: value}))


def adamw(stage):
    case = Case(stage, extra={"optimizer": ADAMW, "gradient_clipping": 0.5})
    return {"weights": weights_of(train(engine_for(case, groups=lambda m: list(m.parameters())), case))}


def changed_insides():
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(DeepSpeedZeroOptimizer, "check_overflow")
        return error_of(engine_for, Case()), error_of(adamw, 2)


def too_old():
    with mock.patch("deepspeed.__version__", "0.20.3+abc"):
        return error_of(engine_for, Case())


PARTLY = {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu", "ratio": 0.5}}}
REFUSALS = {
    'did you mean "SPSAdam"': (refusal, {"optimizer": {"type": "SPSAdamW"}}),
    "did you mean 'weight_decay'": (refusal, {"optimizer": {"type": "sps", "params": {"weight_decy": 0}}}),
    "offload_optimizer.ratio=0.5": (refusal, PARTLY),
    "offload_optimizer.ratio=0.5, which": (refusal, {**PARTLY, "optimizer": ADAMW}, sps_triton.SPS),
    "zero_optimization.zenflow": (refusal, {"zero_optimization": {"stage": 2, "zenflow": {}}}),
    "was given AdamW and would train with that": (refusal, {}, torch.optim.AdamW),
    "process_group has 1": (refusal, {}, local_optimizer),
    "DeepSpeed's data_efficiency, which has not": (new_mode, "data_efficiency", {"enabled": True}),
    "DeepSpeed's disable_allgather, which has not": (new_mode, "disable_allgather", True),
    "needs deepspeed 0.20.4 or later": (too_old,),
}
HARMLESS = {
    "use_lora": True,
    "logging": {"enabled": True},
    "data_efficiency": {"enabled": False},
    "csv_monitor": {"enabled": True, "output_path": "monitor"},
}
ADAM_SIZED = {
    "WarmupLR": {"warmup_max_lr": 3e-4},
    "WarmupDecayLR": {"total_num_steps": 2000},
    "OneCycle": {"cycle_min_lr": 0, "cycle_max_lr": 3e-4},
    "LRRangeTest": {},
}
WAYS = ("factory", "instance", "assigned")
DRY_RUNS = ("plain", "unfused", "bf16-optimizer")
ZERO_GRADS = (None, "engine", "optimizer", "basic_optimizer")


def manual():
    """The config and the loop at the top of the manual's page, with each rank's half of every batch."""
    page = (ROOT / "docs/deepspeed.md").read_text()
    config, loop = re.findall(r"```(?:json|python)\n(.*?)```", page, re.DOTALL)[:2]
    loader = [micro_batches(step, 1, torch.distributed.get_rank(), 2)[0] for step in range(Case.steps)]
    names = {"model": network(), "criterion": criterion, "loader": loader, "config": json.loads(config)}
    exec(loop, names)
    return outcome(names["engine"]), as_one_process(json.loads(config))


def as_one_process(config):
    from deepspeed.runtime.lr_schedules import WarmupDecayLR

    case = Case(params={"warmup_steps": None, **config["optimizer"]["params"]})
    schedule = partial(WarmupDecayLR, **config["scheduler"]["params"])
    return one_process(case, groups=torch.nn.Module.parameters, schedule=schedule)


def converted():
    """An AdamW config with only its type changed, and then with the changes that the error asks for."""
    params = {"lr": 3e-4, "betas": [0.9, 0.95], "eps": "1e-8", "weight_decay": 0.1, "torch_adam": True}
    schedule = {"warmup_min_lr": 0, "warmup_max_lr": 3e-4, "warmup_num_steps": 2, "total_num_steps": 6}
    blocks = {"optimizer": {"type": "SPSAdam", "params": params}, "gradient_clipping": 1.0}
    case = Case(extra={**blocks, "scheduler": {"type": "WarmupDecayLR", "params": schedule}})
    error = error_of(engine_for, case)
    params["lr"] = schedule["warmup_max_lr"] = 1.0
    config = {**case.extra, "optimizer": {"params": {"betas": (0.9, 0.95), "weight_decay": 0.1}}}
    engine = train(engine_for(case, groups=torch.nn.Module.parameters), case)
    return error, outcome(engine), as_one_process(config)


@pytest.fixture(scope="module")
def results():
    jobs = dict(REFUSALS)
    for name, case in WRAPPERS.items():
        jobs |= {(loop, name): (looped, case, loop) for loop in LOOPS}
        jobs["misuse", name] = misuse, replace(case, accumulation=1)
        for whose in ZERO_GRADS:
            jobs["abandoned", name, whose] = after_an_abandoned_backward, replace(case, accumulation=1), whose
    jobs |= {("dry run", name): (after_a_dry_run, WRAPPERS[name]) for name in DRY_RUNS}
    jobs |= {("adamw", stage): (adamw, stage) for stage in (0, 2, 3)}
    jobs |= {("skip", check): (skip_reported, check) for check in (False, True)}
    for name, arguments in ADAM_SIZED.items():
        jobs |= {(name, how): (adam_sized_scheduler, name, arguments, how) for how in WAYS}
    jobs |= {key: (new_mode, key, value) for key, value in HARMLESS.items() if key != "csv_monitor"}
    jobs |= {"harmless": (run, Case(extra=HARMLESS)), "changed": (changed_insides,)}
    return launch((2, {**jobs, "manual": (manual,), "converted": (converted,)}))


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_loop_with_targets_matches_one_process(results, name, loop):
    case = WRAPPERS[name]
    assert_matches(results[loop, name], one_process(case, target=target_of), case.precision)


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("name", ADAM_SIZED)
def test_an_adam_sized_scheduler_is_refused_before_the_weights_move(results, name, how):
    for error, moved in results[name, how]:
        assert re.search(r"peak lr=0.00(1|03) looks like an Adam", error)
        assert moved == 0


def test_monitors_a_scripts_own_keys_and_a_new_mode_that_is_off_are_let_through(results):
    assert [results[key] for key in ("use_lora", "logging", "data_efficiency")] == [["no error"] * 2] * 3
    assert_matches(results["harmless"], one_process(Case()))


@pytest.mark.parametrize("whose", ZERO_GRADS)
@pytest.mark.parametrize("name", WRAPPERS)
def test_an_abandoned_backward_counts_in_the_loss_exactly_if_it_does_in_the_gradient(results, name, whose):
    once = one_process(WRAPPERS[name], [0])["stats"]
    stats = results["abandoned", name, whose][0]["stats"]
    assert stats["grad_norm"] / once["grad_norm"] == pytest.approx(stats["loss"] / once["loss"], rel=0.01)


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_loss_that_the_engine_never_saw_is_an_error_that_changes_nothing(results, name):
    for (no_backward, no_scalar, direct), moved in results["misuse", name]:
        assert "This step has no loss" in no_backward
        assert "needs the loss as one number" in no_scalar
        assert "engine.backward(loss)" in direct
        assert moved == 0


@pytest.mark.parametrize("name", DRY_RUNS)
def test_a_direct_backward_whose_gradient_was_dropped_does_no_harm(results, name):
    assert_matches(results["dry run", name], one_process(WRAPPERS[name]), WRAPPERS[name].precision)


@pytest.mark.parametrize("words", REFUSALS)
def test_initialize_refuses_by_name(results, words):
    assert all(words in error for error in results[words]), results[words]


def test_the_manuals_example_matches_one_process(results):
    ranks, expected = zip(*results["manual"], strict=True)
    assert distance(expected[0], one_process(Case(), [])) > 0.01
    assert_matches(ranks, expected[0])


def test_an_adamw_config_gets_every_line_to_change_at_once_and_then_trains(results):
    for error, found, expected in results["converted"]:
        rate, peak = error.splitlines()
        assert "optimizer.params: lr=0.0003 looks like" in rate
        assert peak.startswith("scheduler.params.warmup_max_lr=0.0003")
        assert_matches([found], expected)


def test_the_engine_learns_of_a_skipped_bfloat16_step_only_if_the_config_asks(results):
    assert (results["skip", False], results["skip", True]) == ([0, 0], [1, 1])


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_adamw_is_still_clipped_and_accumulated_by_deepspeed(results, stage):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for inputs, labels in map(batch, range(Case.steps)):
        criterion(model(inputs), labels).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    assert distance(results["adamw", stage][0], {"weights": model.state_dict()}) < 1e-5


def test_a_deepspeed_whose_insides_changed_is_an_error_for_polyak_optimizers_only(results):
    ours, other = results["changed"][0]
    assert "removed DeepSpeedZeroOptimizer.check_overflow" in ours
    assert other == "no error"
