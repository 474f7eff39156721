"""ZeRO-Infinity gives the weights of one plain process. DeepSpeed builds its operator on libaio."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from sps_triton import SPSAdam, Teacher, stats
from tests import language
from tests.hosts.deepspeed.rounds import build_aio, launch
from tests.hosts.deepspeed.runs import (
    CLASSES,
    FEATURES,
    GROWING,
    OFFLOAD,
    PACKED,
    Case,
    assert_matches,
    assert_same,
    engine_for,
    error_of,
    one_process,
    outcome,
    train,
)

DISK = {"device": "nvme", "nvme_path": "swap", "pin_memory": False}
OPTIMIZER = {"offload_optimizer": {**DISK, "buffer_count": 4}, "sub_group_size": 270_000}
PIPELINED = {
    **OPTIMIZER,
    "offload_optimizer": {**DISK, "buffer_count": 12, "pipeline_read": True, "pipeline_write": True},
}
WEIGHTS = {"offload_param": {**DISK, "buffer_size": 600_000, "max_in_cpu": 0}, "sub_group_size": 270_000}
# With a smaller eps, Adam gives whole steps to gradients that are nothing but rounding.
BASE = Case(3, steps=4, params={"eps": 1e-4})
CASES = {
    "optimizer": replace(BASE, zero=OPTIMIZER),
    "pipelined": replace(BASE, zero=PIPELINED),
    "published": replace(BASE, zero=OPTIMIZER, params={"eps": 1e-4, "safeguard": False, "target": 2.0}),
    "stateless": replace(BASE, rule="SPS", zero=OPTIMIZER, params={}),
    "fp16": replace(BASE, zero=OPTIMIZER, precision="fp16", extra=GROWING),
    "weights": replace(BASE, zero=WEIGHTS | OFFLOAD),
    "both": replace(BASE, zero=WEIGHTS | OPTIMIZER),
}
RESUMED = ("optimizer", "pipelined", "fp16", "both")


def network():
    """Each rank's part of a square matrix is over a MiB, below which nothing is swapped. The biases stay."""
    torch.manual_seed(0)
    widths = [FEATURES, 751, 751, 751, CLASSES]
    return nn.Sequential(*(layer for i in range(4) for layer in (nn.Tanh(), nn.Linear(*widths[i : i + 2]))))


def built(case, first_id=0):
    import deepspeed

    deepspeed.zero.Init.param_id = first_id  # swap files are named by this count, which a process starts at 0
    if "offload_param" not in case.zero:
        return engine_for(case, network())
    start = network().state_dict()
    with deepspeed.zero.Init(config_dict_or_path=case.config()):
        model = network()
    for name, parameter in model.named_parameters():
        with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
            parameter.data.copy_(start[name])
    return engine_for(case, model)


def trained(name):
    case = CASES[name]
    engine = train(built(case), case, range(2))
    if name in RESUMED:
        engine.save_checkpoint(name)
    train(engine, case, range(2, case.steps))
    wrapper = engine.optimizer
    away = {
        "offload_optimizer": len(wrapper.optimizer_swapper.swap_params_info) if wrapper.swap_optimizer else 0,
        "offload_param": sum(flat is None for flat in wrapper.fp16_partitioned_groups_flat),
    }
    return {**outcome(engine), "away": away}


def resumed(name):
    engine = built(case := CASES[name])
    engine.load_checkpoint(name)
    return outcome(train(engine, case, range(2, case.steps)))


def with_a_nan(case):
    return outcome(train(built(case), case, alter=lambda loss, step: loss * torch.nan if step == 1 else loss))


def taught():
    """The target of a step whose student has its weights on NVMe, and the teacher's own loss."""
    import deepspeed

    config, batch = (
        CASES["weights"].config() | {"gradient_accumulation_steps": 1},
        language.collate(language.rows(2)),
    )
    del config["optimizer"]
    model = language.model()
    optimizer = SPSAdam(model.parameters(), target=Teacher(language.teacher()))
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    engine.backward(engine(**batch).loss)
    engine.step()
    return stats(engine)["target"], language.teacher()(**batch).loss.item()


def refusals():
    case = CASES["optimizer"]
    foreign = error_of(built(replace(case, rule="SPSIMA", params={})).load_checkpoint, "optimizer")
    renamed = error_of(built(case, first_id=50).load_checkpoint, "optimizer")
    muon = error_of(built, replace(case, rule="SPSMuon", params={}))
    return foreign, renamed, error_of(built, replace(case, params=PACKED)), muon


@pytest.fixture(scope="module")
def results():
    if not build_aio():
        pytest.skip("needs libaio and its header")
    jobs = {name: (trained, name) for name in CASES} | {
        ("resumed", name): (resumed, name) for name in RESUMED
    }
    return launch(
        (2, {**jobs, "nan": (with_a_nan, CASES["optimizer"]), "refusals": (refusals,), "taught": (taught,)})
    )


@pytest.mark.parametrize("name", CASES)
def test_what_is_on_nvme_trains_as_in_one_process(results, name):
    case = CASES[name]
    for kind, count in results[name][0]["away"].items():
        assert (count >= 2) == (case.zero.get(kind, {}).get("device") == "nvme")
    assert_matches(results[name], one_process(case, model=network()), case.precision)


@pytest.mark.parametrize("name", RESUMED)
def test_a_checkpoint_resumes_bit_for_bit(results, name):
    for again, unbroken in zip(results["resumed", name], results[name], strict=True):
        assert_same(again, unbroken)


def test_a_step_that_is_not_finite_changes_nothing(results):
    assert_matches(results["nan"], one_process(CASES["optimizer"], [0, 2, 3], network()))


def test_a_live_teacher_gives_its_target(results):
    for target, own in results["taught"]:
        assert target == pytest.approx(own, rel=1e-5)


def test_a_checkpoint_that_cannot_be_resumed_and_narrow_state_are_refused(results):
    foreign, renamed, narrow, muon = results["refusals"][0]
    assert "saved by SPSAdam" in foreign and "lacks this engine's swap files" in renamed
    assert "remove state_dtype" in narrow and "offloaded to NVMe" in muon
