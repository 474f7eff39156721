import subprocess
import sys
from functools import reduce

import pytest
import torch

from sps_triton import SPS, SPSIMA, SPSAdam
from sps_triton.hosts.deepspeed.config import check_config, optimizer_options
from sps_triton.hosts.deepspeed.modes import KNOWN, REFUSALS, unknown
from tests.launch import ROOT, environment, on_ranks


def config(kind="SPSAdam", **params):
    return {"optimizer": {"type": kind, "params": params}}


def with_setting(path, value):
    return {**config(), **reduce(lambda inner, key: {key: inner}, reversed(path.split(".")), value)}


@pytest.mark.parametrize(
    ("kind", "rule"),
    [
        *((kind, SPS) for kind in ("SPS", "sps")),
        *((kind, SPSIMA) for kind in ("SPSIMA", "SPS-IMA", "sps_ima")),
        *((kind, SPSAdam) for kind in ("SPSAdam", "sps-adam", "SPS_ADAM")),
        *((kind, None) for kind in ("AdamW", "Adam", None)),
    ],
)
def test_a_type_is_read_in_any_spelling(kind, rule):
    assert check_config(config(kind)) is rule


@pytest.mark.parametrize(
    ("params", "options"),
    [
        (None, {}),
        ({"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"}, {}),
        ({"betas": ["auto", "auto"], "torch_adam": True, "adam_w_mode": True, "amsgrad": "false"}, {}),
        ({"eps": "1e-8", "lr": " 1 ", "betas": [0.9, "0.95"]}, {"eps": 1e-8, "lr": 1, "betas": (0.9, 0.95)}),
        ({"betas": ["average", 0.9], "max_step": None}, {"betas": ("average", 0.9), "max_step": None}),
        *(({"state_dtype": name}, {"state_dtype": torch.bfloat16}) for name in ("bf16", "torch.bfloat16")),
        ({"state_dtype": "int8"}, {"state_dtype": torch.int8}),
    ],
)
def test_params_are_read_as_people_write_them(params, options):
    assert optimizer_options(params) == options
    assert check_config({"optimizer": {"type": "SPSAdam", "params": params}}) is SPSAdam


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (config("SPSAdamW"), 'did you mean "SPSAdam"'),
        (config("SPS IMA"), 'did you mean "SPSIMA"'),
        (config(wieght_decay="auto"), "did you mean 'weight_decay'"),
        (config("SPS", betas=[0.9, 0.999]), "SPS has no argument 'betas': remove it"),
        (config(lr="3e-4"), "looks like an Adam learning rate"),
        (config(eps="tiny"), "eps='tiny' is not valid"),
        (config(adam_w_mode=False), "adam_w_mode=False has no counterpart"),
        (config(state_dtype="float16"), 'use "bfloat16"'),
        ({"optimizer": {"type": "SPS", "params": [1]}}, "write an object"),
        ({"optimizer": {"type": "SPS", "parameters": {"lr": 0.5}}}, 'parameters .* did you mean "params"'),
        ({"optimizer": {"type": "SPS", "weight_decay": 0.1}}, 'weight_decay .* move it into "params"'),
        (with_setting("scheduler", {"type": "WarmupDecayLR"}), "warmup_max_lr=0.001 looks like"),
        (with_setting("scheduler", {"type": "WarmupLR", "params": {"warmup_max_lr": "1e-4"}}), "at 1.0"),
        (with_setting("scheduler", {"type": "OneCycle", "params": {"cycle_max_lr": [1e-3, 0]}}), "cycle_max"),
        (with_setting("scheduler", {"type": "LRRangeTest"}), "lr_range_test_min_lr=0.001 looks like"),
        (with_setting("scheduler", {"type": "cosineannealinglr"}), 'write "CosineAnnealingLR"'),
        (
            with_setting("scheduler", {"type": "warmupdecaylr", "params": {"warmup_max_lr": 3e-4}}),
            'write "WarmupDecayLR".\n.*warmup_max_lr=0.0003 looks like',
        ),
        (with_setting("zero_optimization.offload_optimizer.device", "NVMe"), 'use "cpu"'),
        (with_setting("zero_optimization.offload_param.device", "CPU"), "in lower case"),
        (with_setting("bf16.bf16_master_weights_and_grads", True), "add bf16_optimizer_states"),
    ],
)
def test_a_bad_config_gets_its_cause_and_the_way_out(given, words):
    with pytest.raises(ValueError, match=words):
        check_config(given)


# For each refused setting, a value that turns it on and one that leaves it off.
SETTINGS = {
    "device": ("disk", "nvme"),
    "ratio": (0.5, 1),
    "expert_tensor_parallel_size": (2, 1),
    **dict.fromkeys(("zenflow", "reflow"), ({}, None)),
    **dict.fromkeys(
        ("quantization", "hifloat8", "hybrid_engine"),
        ({"inner": {"enabled": True}}, {"inner": {"enabled": False}}),
    ),
}


@pytest.mark.parametrize("path", [*REFUSALS, "zero_optimization.zero_quantized_weights"])
def test_a_refused_mode_is_named_in_its_error_and_in_the_manual(path):
    name = path.rsplit(".", 1)[-1]
    on, off = SETTINGS.get(name, ("true", "false"))
    with pytest.raises(ValueError, match=f"DeepSpeed's {path}"):
        check_config(with_setting(path, on))
    assert check_config(with_setting(path, off)) is SPSAdam
    assert name in (ROOT / "docs/deepspeed.md").read_text()


@pytest.mark.parametrize("place", [place for place in KNOWN if place])
def test_a_mode_that_we_have_never_seen_is_refused_unless_it_is_off(place):
    for on in (True, "yes", 4, "fast", {}, {"enabled": True}):
        with pytest.raises(ValueError, match=f"DeepSpeed's {place}.new_mode.* has not been checked"):
            check_config(with_setting(f"{place}.new_mode", on))
    for off in (False, "false", 0, None, {"enabled": False}):
        assert check_config(with_setting(f"{place}.new_mode", off)) is SPSAdam
    assert check_config(with_setting(f"{place}._comment", "why")) is SPSAdam


def _settings_of_deepspeed():
    from deepspeed.module_inject.auto_ep_config import AutoEPConfig
    from deepspeed.runtime import precision_config
    from deepspeed.runtime.tensor_parallel.config import TPTrainingConfig
    from deepspeed.runtime.zero import config as zero

    models = {
        "zero_optimization": zero.DeepSpeedZeroConfig,
        "zero_optimization.offload_optimizer": zero.DeepSpeedZeroOffloadOptimizerConfig,
        "zero_optimization.offload_param": zero.DeepSpeedZeroOffloadParamConfig,
        "bf16": precision_config.DeepSpeedBF16Config,
        "fp16": precision_config.DeepSpeedFP16Config,
        "tensor_parallel": TPTrainingConfig,
    }
    names = {
        place: [name for key, field in model.model_fields.items() for name in (key, field.alias or key)]
        for place, model in models.items()
    }
    return {**names, "expert_parallel": list(AutoEPConfig.__dataclass_fields__)}


def test_every_setting_of_the_installed_deepspeed_has_been_judged():
    [names] = on_ranks(_settings_of_deepspeed, 1)
    paths = [f"{place}.{name}" for place in names for name in names[place]]
    left = {
        path.split(".")[-1] for path in paths if unknown(with_setting(path, True), path.rpartition(".")[0])
    }
    quantized = {"zero_quantized_weights", "zero_quantized_nontrainable_weights"}
    assert left == {*quantized, "legacy_stage1", "kernel_inject", "replace_with_kernel_inject"}


def test_a_comment_beside_the_type_is_let_through():
    assert check_config({"optimizer": {"type": "SPS", "_comment": "é", "legacy_fusion": False}}) is SPS


def test_all_refused_modes_are_named_at_once():
    with pytest.raises(ValueError, match=r"zenflow.*\n.*deepcompile"):
        check_config({**with_setting("zero_optimization.zenflow", {}), "compile": {"deepcompile": True}})


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("zero_optimization", True),
        ("zero_optimization.offload_optimizer.ratio", "auto"),
        ("zero_optimization.stage3_prefetch_bucket_size", "auto"),
        ("scheduler", {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto"}}),
        ("scheduler", {"type": "WarmupCosineLR"}),
    ],
)
def test_what_a_host_fills_in_later_is_let_through(path, value):
    assert check_config(with_setting(path, value)) is SPSAdam


def test_a_config_is_checked_without_importing_deepspeed():
    script = (
        "import sys; from sps_triton.hosts.deepspeed.config import check_config;"
        "check_config({'optimizer': {'type': 'SPS'}}); assert 'deepspeed' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script], env=environment()).returncode == 0
