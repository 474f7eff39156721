"""DeepSpeed's checkpoints, ordinary and universal, carry the whole optimizer."""

from unittest import mock

import pytest
import torch

from sps_triton.engine import formats
from tests.hosts.deepspeed import fixtures
from tests.hosts.deepspeed.rounds import build_aio, launch
from tests.hosts.deepspeed.runs import (
    COMPACT,
    FP32_SUMS,
    GROWING,
    OFFLOAD,
    PACKED,
    Case,
    assert_matches,
    assert_near,
    assert_same,
    distance,
    engine_for,
    error_of,
    one_process,
    outcome,
    train,
    weights_of,
)

RULES = ("SPS", "SPSIMA", "SPSAdam")
SAVED_AT = 3
DECAY = {"type": "WarmupDecayLR", "params": {"warmup_max_lr": 1, "warmup_num_steps": 2, "total_num_steps": 9}}
UNIVERSAL = {f"{rule}-zero{stage}": Case(stage, rule) for rule in RULES for stage in (2, 3)}
UNIVERSAL |= {f"compact-zero{stage}": Case(stage, precision="bf16", params=COMPACT) for stage in (2, 3)}
CONSOLIDATED = list(UNIVERSAL)  # zero_to_fp32 reads no checkpoint of BF16_Optimizer, whatever it wraps
UNIVERSAL["BF16_Optimizer"] = Case(1, "SPSIMA", "bf16", extra=FP32_SUMS)
EIGHT_BITS = {f"int8-zero{stage}": Case(stage, params=PACKED) for stage in (0, 1, 2, 3)}
EIGHT_BITS |= {f"int8-offload-zero{stage}": Case(stage, params=PACKED, zero=OFFLOAD) for stage in (2, 3)}
EIGHT_BITS["int8-SPSIMA-zero2"] = Case(2, "SPSIMA", params=PACKED)
RESIZED = {name: EIGHT_BITS[name] for name in ("int8-zero2", "int8-zero3", "int8-SPSIMA-zero2")}
CASES = {
    **UNIVERSAL,
    **EIGHT_BITS,
    **{f"{rule}-zero0": Case(0, rule) for rule in RULES},
    "compact-zero0": Case(0, precision="bf16", params=COMPACT),
    "scheduled-zero1": Case(1, extra={"scheduler": DECAY}),
    **{f"fp16-zero{stage}": Case(stage, precision="fp16", extra=GROWING) for stage in (0, 2, 3)},
    **{f"offload-zero{stage}": Case(stage, zero=OFFLOAD) for stage in (2, 3)},
}
ADAMW = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}}
# What saved it, and words of the refusal.
FOREIGN = {
    **{f"AdamW-zero{stage}": (Case(stage, extra=ADAMW), "by another optimizer") for stage in (0, 2, 3)},
    **{f"SPSIMA-zero{stage}": (Case(stage, "SPSIMA"), "by SPSIMA") for stage in (2, 3)},
    **{f"newer-zero{stage}": (Case(stage), "update sps-triton") for stage in (2, 3)},
    "elastic-zero2": (Case(2, zero={"elastic_checkpoint": True}, extra=ADAMW), "by another optimizer"),
}
FIXTURES = [(f"format{n}", stage) for n in range(1, formats.FORMAT) for stage in fixtures.STAGES]
FOREIGN_UNIVERSAL = [name for name in FOREIGN if name not in ("AdamW-zero0", "elastic-zero2")]


def save(name, case):
    """The weights that were saved, and the end of the run that went on."""
    engine = train(engine_for(case), case, range(SAVED_AT))
    with mock.patch.object(formats, "FORMAT", formats.FORMAT + name.startswith("newer")):
        engine.save_checkpoint(name, "saved")
    saved = weights_of(engine)
    return saved if name in FOREIGN and name not in CASES else (saved, finish(engine, case))


def finish(engine, case):
    result = outcome(train(engine, case, range(SAVED_AT, case.steps)))
    states = engine.basic_optimizer.state.values()
    return {**result, "state": {(key, value.dtype) for state in states for key, value in state.items()}}


def convert(name):
    """With DeepSpeed's converter, which knows nothing of these optimizers."""
    from deepspeed.checkpoint import ds_to_universal

    arguments = [
        f"--input_folder={name}/saved",
        f"--output_folder={name}/universal",
        "--inject_missing_state",
    ]
    with mock.patch("sys.argv", ["", *arguments, "--num_extract_workers=1", "--num_merge_workers=1"]):
        ds_to_universal.main(ds_to_universal.parse_arguments())


def engine_to_load(case, tag):
    return engine_for(case, config={**case.config(), "checkpoint": {"load_universal": tag == "universal"}})


def resume(name, case, tag="saved"):
    engine = engine_to_load(case, tag)
    engine.load_checkpoint(name, tag)
    held = bytes_of_state(engine)
    return {**finish(engine, case), "held": held, "needed": bytes_of_state(engine, links=False)}


def bytes_of_state(engine, links=True):
    """Of the storages in the optimizer's state, and in the views of it that ZeRO keeps on each parameter."""
    states = list(engine.basic_optimizer.state.values())
    for parameter in engine.module.parameters() if links else ():
        states.append(getattr(getattr(parameter, "_hp_mapping", None), "optim_fragment", None) or {})
    storages = [tensor.untyped_storage() for state in states for tensor in state.values()]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def rewind(name, case):
    """Load into an engine that has trained past the checkpoint."""
    engine = train(engine_for(case), case)
    engine.load_checkpoint(name, "saved")
    return finish(engine, case)


def from_step_zero(case):
    engine_for(case).save_checkpoint(folder := f"zero{case.stage}-at-0")
    engine = engine_for(case)
    engine.load_checkpoint(folder)
    return finish(train(engine, case, range(SAVED_AT)), case)


def refuse(name, tag):
    """The error, and whether the engine can still train, save and load afterwards."""
    case = Case(FOREIGN[name][0].stage)
    engine = engine_to_load(case, tag)
    error = error_of(engine.load_checkpoint, name, tag)
    train(engine, case, range(SAVED_AT)).save_checkpoint(f"after-{name}-{tag}", "saved")
    return error, resume(f"after-{name}-{tag}", case)["stats"]["step"]


def weights_alone(stage):
    engine = engine_for(Case(stage))
    engine.load_checkpoint(f"AdamW-zero{stage}", "saved", load_module_only=True)
    return {"weights": weights_of(engine)}, outcome(train(engine, Case(stage), [0]))["stats"]["step"]


def open_fixture(name, stage):
    """What the engine holds after the load, and its count of steps after one more."""
    engine = engine_for(Case(stage))
    engine.load_checkpoint(str(fixtures.FOLDER / name), f"zero{stage}")
    return fixtures.contents(engine), outcome(train(engine, Case(stage), [fixtures.STEPS]))["stats"]["step"]


def consolidate(name):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    return get_fp32_state_dict_from_zero_checkpoint(name, "saved")


@pytest.fixture(scope="module")
def results():
    build_aio()
    saving = {("save", name): (save, name, case) for name, case in CASES.items()}
    saving |= {("save", name): (save, name, case) for name, (case, _) in FOREIGN.items() if name not in CASES}
    converting = {("convert", name): (convert, name) for name in [*UNIVERSAL, *RESIZED, *FOREIGN_UNIVERSAL]}
    converting |= {("fp32", name): (consolidate, name) for name in CONSOLIDATED}
    two = {("resume", name): (resume, name, case) for name, case in CASES.items()}
    two |= {("rewind", name): (rewind, name, case) for name, case in CASES.items() if "SPSAdam" in name}
    two |= {("refuse", name, "saved"): (refuse, name, "saved") for name in FOREIGN}
    two |= {("refuse", name, "universal"): (refuse, name, "universal") for name in FOREIGN_UNIVERSAL}
    two |= {("step 0", stage): (from_step_zero, Case(stage)) for stage in (0, 2, 3)}
    two |= {fixture: (open_fixture, *fixture) for fixture in FIXTURES}
    two |= {("weights alone", stage): (weights_alone, stage) for stage in (0, 2, 3)}
    two["to 8 bits"] = resume, "SPSAdam-zero2", EIGHT_BITS["int8-zero2"]
    two["from 8 bits"] = resume, "int8-zero3", Case(3, params={"state_dtype": "float32"})
    three = {
        ("universal", name): (resume, name, case, "universal") for name, case in (UNIVERSAL | RESIZED).items()
    }
    return launch((2, saving), (1, converting), (2, two), (3, three))


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_resumes_bit_for_bit(results, name):
    for resumed, (_, unbroken) in zip(results["resume", name], results["save", name], strict=True):
        assert_same(resumed, unbroken)
        assert resumed["state"] == unbroken["state"]


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_load_replaces_the_state_of_an_engine_that_has_trained(results, stage):
    name = f"SPSAdam-zero{stage}"
    assert_same(results["rewind", name][0], results["save", name][0][1])


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_checkpoint_from_before_the_first_step_resumes(results, stage):
    assert_same(results["step 0", stage][0], results["save", f"SPSAdam-zero{stage}"][0][1])


@pytest.mark.parametrize("name", UNIVERSAL)
def test_a_universal_checkpoint_of_two_ranks_resumes_on_three(results, name):
    results["convert", name]
    _, unbroken = results["save", name][0]
    assert_matches(results["universal", name], unbroken, UNIVERSAL[name].precision)
    assert all(rank["state"] == unbroken["state"] for rank in results["universal", name])


@pytest.mark.parametrize("name", EIGHT_BITS)
def test_8_bit_state_stays_near_one_process_with_fp32_state(results, name):
    ranks = [unbroken for _, unbroken in results["save", name]]
    assert {dtype for _, dtype in ranks[0]["state"]} == {torch.int8, torch.uint8}
    assert_near(ranks, one_process(Case(rule=EIGHT_BITS[name].rule)))


@pytest.mark.parametrize("name", RESIZED)
def test_8_bit_state_of_two_ranks_resumes_on_three(results, name):
    results["convert", name]
    _, unbroken = results["save", name][0]
    assert_near(results["universal", name], unbroken)
    assert all(rank["state"] == unbroken["state"] for rank in results["universal", name])


@pytest.mark.parametrize(("name", "dtype"), [("to 8 bits", torch.int8), ("from 8 bits", torch.float32)])
def test_state_takes_the_type_of_the_config_that_loads_it(results, name, dtype):
    assert ("exp_avg", dtype) in results[name][0]["state"]
    assert_near(results[name], one_process(Case()))


@pytest.mark.parametrize(
    ("how", "name"), [(how, name) for how in ("resume", "universal") for name in UNIVERSAL]
)
def test_a_load_leaves_one_copy_of_the_state(results, how, name):
    for rank in results[how, name]:
        assert rank["held"] <= rank["needed"]


@pytest.mark.parametrize(("name", "stage"), FIXTURES)
def test_a_checkpoint_of_each_released_format_opens(results, name, stage):
    expected = torch.load(fixtures.FOLDER / name / f"zero{stage}.pt", weights_only=True)
    for loaded, steps in results[name, stage]:
        assert expected["stats"].items() <= loaded["stats"].items()
        assert distance(expected, loaded) == 0
        assert steps == fixtures.STEPS + 1


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_run_can_start_from_the_weights_of_adamws_checkpoint(results, stage):
    loaded, steps = results["weights alone", stage][0]
    assert distance(loaded, {"weights": results["save", f"AdamW-zero{stage}"][0]}) == 0
    assert steps == 1


@pytest.mark.parametrize("name", CONSOLIDATED)
def test_zero_to_fp32_gives_the_master_weights(results, name):
    saved, _ = results["save", name][0]
    assert distance({"weights": saved}, {"weights": results["fp32", name][0]}) == 0


@pytest.mark.parametrize(
    ("name", "tag"),
    [(name, "saved") for name in FOREIGN] + [(name, "universal") for name in FOREIGN_UNIVERSAL],
)
def test_state_of_another_optimizer_or_a_newer_format_is_refused(results, name, tag):
    for error, steps in results["refuse", name, tag]:
        assert error.startswith("ValueError: This optimizer state")
        assert FOREIGN[name][1] in error
        assert steps == Case.steps
