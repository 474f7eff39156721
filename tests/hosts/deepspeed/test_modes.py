"""DeepSpeed's precisions, offloads and switches each give the weights of one plain process."""

from dataclasses import replace

import pytest
import torch

import sps_triton
from tests.hosts.deepspeed.rounds import launch
from tests.hosts.deepspeed.runs import (
    FP32_SUMS,
    OFFLOAD,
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
    two_groups,
)

PARAMETERS_TOO = {**OFFLOAD, "offload_param": {"device": "cpu", "pin_memory": False}}
STATIC = {"fp16": {"enabled": True, "loss_scale": 128}}
MODES = {
    "BF16_Optimizer": Case(1, precision="bf16", extra=FP32_SUMS),
    "BF16_Optimizer-immediate": Case(
        1, precision="bf16", extra={**FP32_SUMS, "bf16": {"enabled": True, "immediate_grad_update": True}}
    ),
    **{f"zero{s}-fp32-sums": Case(s, precision="bf16", extra=FP32_SUMS) for s in (2, 3)},
    **{f"zero{s}-offload": Case(s, zero=OFFLOAD) for s in (1, 2, 3)},
    **{f"zero{s}-offload-bf16": Case(s, "SPSIMA", "bf16", zero=OFFLOAD) for s in (2, 3)},
    "zero2-offload-fp32-sums": Case(2, precision="bf16", zero=OFFLOAD, extra=FP32_SUMS),
    "zero3-offload-parameters": Case(3, zero=PARAMETERS_TOO),
    **{f"zero{s}-static-scale": Case(s, precision="fp16", extra=STATIC) for s in (0, 2, 3)},
    **{f"zero{s}-autocast": Case(s, autocast="bf16") for s in (0, 1, 2, 3)},
    **{f"zero{s}-no-accumulation": Case(s, accumulation=1) for s in (1, 2, 3)},
    **{f"{name}-accumulation-3": replace(case, accumulation=3) for name, case in WRAPPERS.items()},
    "zero1-offload-accumulation-4": Case(1, zero=OFFLOAD, accumulation=4),
    **{f"zero{s}-offload-no-accumulation": Case(s, zero=OFFLOAD, accumulation=1) for s in (2, 3)},
    **{f"zero{s}-published": Case(s, params={"safeguard": False, "target": 2.0}) for s in (0, 3)},
    "overlap_comm": Case(2, zero={"overlap_comm": True}),
    "small-buckets": Case(2, zero={"reduce_bucket_size": 20, "allgather_bucket_size": 20}),
    "not-contiguous-zero3": Case(3, zero={"contiguous_gradients": False}),
    "round_robin_gradients": Case(2, zero={"round_robin_gradients": True}),
    "round_robin_gradients-offload": Case(2, zero={"round_robin_gradients": True, **OFFLOAD}),
    "no-reduce_scatter": Case(2, zero={"reduce_scatter": False}, extra={"gradient_predivide_factor": 2}),
    "prescale_gradients": Case(0, extra={"prescale_gradients": True}),
    "gradient_clipping": Case(2, extra={"gradient_clipping": 0.01}),
    "hpz": Case(3, zero={"zero_hpz_partition_size": 2}),
    "parameter_alignment": Case(2, zero={"parameter_alignment": True}),
    "parameter_alignment-fp32-sums": Case(
        2, precision="bf16", zero={"parameter_alignment": True}, extra=FP32_SUMS
    ),
    "no-compute_grad_norm": Case(2, zero={"compute_grad_norm": False}),
    "not-contiguous": Case(2, zero={"contiguous_gradients": False}),
    "keep_in_fp32_modules": Case(3, precision="bf16", extra={"data_types": {"keep_in_fp32_modules": ["2"]}}),
}
# The scale starts too high, and grows after each two good steps, so that both happen several times.
DYNAMIC = {"fp16": {"enabled": True, "initial_scale_power": 18, "loss_scale_window": 2, "hysteresis": 1}}
SCALED = {
    **{f"zero{s}": Case(s, precision="fp16", steps=12, extra=DYNAMIC) for s in (0, 1, 2, 3)},
    **{f"zero{s}-offload": Case(s, precision="fp16", steps=12, extra=DYNAMIC, zero=OFFLOAD) for s in (2, 3)},
    **{f"zero{s}-autocast": Case(s, autocast="fp16", steps=12) for s in (0, 2, 3)},
}
BF16_MASTERS = {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
SCHEDULERS = {
    "WarmupLR": {"warmup_max_lr": 1.0, "warmup_num_steps": 3},
    "WarmupDecayLR": {"warmup_max_lr": [1.0, 0.5], "warmup_num_steps": 2, "total_num_steps": 8},
    "WarmupCosineLR": {"warmup_num_steps": 2, "total_num_steps": 8},
    "OneCycle": {"cycle_min_lr": 0.1, "cycle_max_lr": 1.0, "cycle_first_step_size": 3},
    "CosineAnnealingLR": {"T_max": 8},
}


def scaled(case):
    engine = engine_for(case)
    scaler = engine._polyak_binding.scale.scaler
    if scaler:
        scaler.load_state_dict({**scaler.state_dict(), "scale": 2.0**18, "growth_interval": 2})
    scales, applied = [], []
    for step in range(case.steps):
        scales.append(scaler.get_scale() if scaler else engine.optimizer.loss_scale)
        taken = sps_triton.stats(engine)["step"]
        train(engine, case, [step])
        if sps_triton.stats(engine)["step"] > taken:
            applied.append(step)
            result = outcome(engine)
    return {**result, "scales": scales, "applied": applied, "skipped_steps": engine.skipped_steps}


class Subclass(sps_triton.SPSAdam):
    pass


def handed_over(case, factory):
    model, config = network(), case.config()
    del config["optimizer"]

    def build(groups):
        return Subclass(groups, **case.options())

    optimizer = build if factory else build(two_groups(model))
    return outcome(train(engine_for(case, model, config=config, optimizer=optimizer), case))


def scheduled(name):
    from deepspeed.runtime import lr_schedules

    case = Case(
        3 if hasattr(lr_schedules, name) else 0,
        extra={"scheduler": {"type": name, "params": SCHEDULERS[name]}},
    )
    kind = getattr(lr_schedules, name, None) or getattr(torch.optim.lr_scheduler, name)
    return run(case), one_process(case, schedule=lambda optimizer: kind(optimizer, **SCHEDULERS[name]))


def unmanaged(stage):
    case = Case(stage, extra={"managed_gradient_accumulation": False})
    engine = engine_for(case)
    for step in range(case.steps):
        for inputs, labels in my_batches(engine, case, step):
            engine.backward(criterion(engine(inputs), labels))
        engine.step()
    return outcome(engine)


def built_in_shards(case):
    import deepspeed

    with deepspeed.zero.Init(config_dict_or_path=case.config()):
        model = network()
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        for parameter, whole in zip(model.parameters(), network().parameters(), strict=True):
            parameter.data.copy_(whole)
    return outcome(train(engine_for(case, model), case))


def with_states_moved(case):
    engine = train(engine_for(case), case, range(3))
    engine.offload_states(pin_memory=False)
    engine.reload_states()
    return outcome(train(engine, case, range(3, case.steps)))


def compiled(case):
    engine = engine_for(case)
    engine.compile(backend="aot_eager")
    return outcome(train(engine, case))


@pytest.fixture(scope="module")
def results():
    jobs = {name: (run, case) for name, case in MODES.items()}
    jobs |= {("scaled", name): (scaled, case) for name, case in SCALED.items()}
    jobs |= {("scheduled", name): (scheduled, name) for name in SCHEDULERS}
    for stage in (0, 1, 2, 3):
        case = Case(stage, zero=OFFLOAD if stage else {})
        jobs |= {("handed", stage, factory): (handed_over, case, factory) for factory in (False, True)}
        jobs["unmanaged", stage] = unmanaged, stage
    for stage in (2, 3):
        jobs["bf16 masters", stage] = run, Case(stage, precision="bf16", extra={"bf16": BF16_MASTERS})
    for stage in (0, 2):
        case = Case(stage, extra={"gradient_allreduce_op": "sum"})
        jobs["sum", stage] = run, case
    jobs |= {"zero.Init": (built_in_shards, Case(3)), "offload_states": (with_states_moved, Case(2))}
    return launch((2, {**jobs, "compile": (compiled, Case(2))}))


@pytest.mark.parametrize("name", MODES)
def test_a_mode_matches_one_process(results, name):
    case = MODES[name]
    assert_matches(results[name], one_process(case), case.autocast or case.precision)


@pytest.mark.parametrize("name", SCALED)
def test_a_dynamic_loss_scale_skips_overflows_and_leaves_no_trace_in_other_steps(results, name):
    case, ranks = SCALED[name], results["scaled", name]
    scales, applied = ranks[0]["scales"], ranks[0]["applied"]
    assert any(scales[step + 1] > scales[step] for step in applied[:-1])
    assert 4 < len(applied) < case.steps - 1
    assert ranks[1]["scales"] == scales
    assert case.autocast or ranks[0]["skipped_steps"] == case.steps - len(applied)
    assert_matches(ranks, one_process(case, applied), "fp16")


@pytest.mark.parametrize("factory", [False, True])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_an_instance_or_a_factory_needs_no_switch_even_with_offload(results, stage, factory):
    assert_matches(results["handed", stage, factory], one_process(Case()))


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_multiplies_the_step(results, name):
    ranks, expected = zip(*results["scheduled", name], strict=True)
    assert distance(expected[0], one_process(Case())) > 1e-3
    assert_matches(ranks, expected[0])


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_accumulation_that_the_script_manages_matches_one_process(results, stage):
    assert_matches(results["unmanaged", stage], one_process(Case()))


@pytest.mark.parametrize("stage", [0, 2])
def test_summed_gradients_go_with_summed_losses(results, stage):
    assert_matches(results["sum", stage], one_process(Case(), factor=2))


@pytest.mark.parametrize("stage", [2, 3])
def test_bfloat16_master_weights_stay_within_a_few_roundings_of_one_process(results, stage):
    expected = one_process(Case(precision="bf16"))
    for rank in results["bf16 masters", stage]:
        # Each step rounds to a neighbour, and the weights are below 2.
        assert distance(rank, expected) < Case.steps * 2**-7
        assert rank["stats"]["step_size"] == pytest.approx(expected["stats"]["step_size"], rel=0.05)


@pytest.mark.parametrize("name", ["zero.Init", "offload_states", "compile"])
def test_a_model_that_deepspeed_builds_moves_or_compiles_matches_one_process(results, name):
    assert_matches(results[name], one_process(Case()))
