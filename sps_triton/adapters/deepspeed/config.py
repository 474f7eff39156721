"""All that can be judged from a DeepSpeed config alone, as a plain dict and with no DeepSpeed imported."""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ...optim import SPS, SPSIMA, SPSAdam
from ...optim.options import Options, refuse_adam_lr
from ...targets import from_config

Rule = type[SPS] | type[SPSIMA] | type[SPSAdam]
RULES: tuple[Rule, ...] = (SPS, SPSIMA, SPSAdam)

_ARGUMENTS = {"lr", "momentum", "betas", "eps", *Options.__annotations__}
# These choose among the implementations of Adam, and mean nothing here.
_IMPLEMENTATION = {"torch_adam", "fused", "foreach", "set_grad_none", "fp32_optimizer_states"}
# These describe what the Polyak optimizers always do, if they have this value.
_FIXED = {"adam_w_mode": True, "adamw_mode": True, "bias_correction": True, "amsgrad": False}
_DTYPES = {
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
    "float32": torch.float32,
    "fp32": torch.float32,
    "float64": torch.float64,
    "fp64": torch.float64,
}
# A scheduler's parameter that holds its peak, and the default where that is not the optimizer's `lr`.
_PEAKS = {
    "WarmupLR": ("warmup_max_lr", None),
    "WarmupDecayLR": ("warmup_max_lr", 0.001),
    "OneCycle": ("cycle_max_lr", None),
    "OneCycleLR": ("max_lr", None),
    "CyclicLR": ("max_lr", None),
}


def setting(config: Any, path: str) -> Any:
    """The value at a dotted path, or None."""
    for key in path.split("."):
        config = config.get(key) if isinstance(config, Mapping) else None
    return config


def _number(value: Any) -> Any:
    """YAML and templates leave a number such as 1e-8 as a string."""
    if isinstance(value, list | tuple):
        return tuple(map(_number, value))
    if isinstance(value, str) and re.fullmatch(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*", value):
        return float(value)
    return value


def is_on(value: Any) -> bool:
    """DeepSpeed reads a switch through pydantic, which also takes it as a string."""
    return bool(_number(value)) and str(value).lower() not in ("auto", "false", "no", "off")


def bf16_has(config: Mapping[str, Any], switch: str) -> bool:
    return is_on(setting(config.get("bf16", config.get("bfloat16")), switch))


def _given(value: Any) -> bool:
    return value is not None


def _nvme(value: Any) -> bool:
    return value == "nvme"


def _compares(test: Callable[[float], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(_number(value), int | float) and test(_number(value))


def _enables(block: Any) -> bool:
    return isinstance(block, Mapping) and (is_on(block.get("enabled")) or any(map(_enables, block.values())))


class Refusal(NamedTuple):
    path: str
    applies: Callable[[Any], bool]
    reason: str
    instead: str = "remove it"


_IN_PIECES = "steps some weights before the whole gradient is in reach"
_OWN_ADAM = "runs DeepSpeed's own Adam"
_UNCHECKED = "has not been checked against one process"
_CPU = 'use "offload_optimizer": {"device": "cpu"} without it'
SEQUENCE_PARALLEL = Refusal(
    "sequence_parallel_size",
    _compares(lambda size: size > 1),
    "adds up the ranks' gradients, and a script's loss may be either one rank's part or the whole",
    "use ZeRO-3 or tensor parallelism",
)
REFUSALS = (
    Refusal("zero_optimization.offload_optimizer.device", _nvme, _IN_PIECES, 'use "cpu"'),
    Refusal("zero_optimization.offload_param.device", _nvme, _UNCHECKED, 'use "cpu"'),
    Refusal("zero_optimization.offload_optimizer.ratio", _compares(lambda r: r < 1), _OWN_ADAM, "use 1.0"),
    Refusal("zero_optimization.offload_optimizer.super_offload", is_on, _IN_PIECES, _CPU),
    Refusal("zero_optimization.zenflow", _given, _OWN_ADAM, _CPU),
    Refusal("zero_optimization.reflow", _given, _OWN_ADAM, _CPU),
    Refusal("zero_optimization.zero_quantized_gradients", is_on, "adds noise to the gradient's norm"),
    Refusal("zero_optimization.zero_quantized_weights", is_on, _UNCHECKED),
    Refusal("zero_optimization.zero_quantized_nontrainable_weights", is_on, _UNCHECKED),
    Refusal(
        "zero_optimization.mics_shard_size",
        _compares(lambda size: size > 0),
        _UNCHECKED,
        "use zero_hpz_partition_size",
    ),
    Refusal(
        "zero_optimization.elastic_checkpoint",
        is_on,
        "leaves the step size's history out of checkpoints",
        "use a universal checkpoint to change the number of ranks",
    ),
    Refusal("fp16.fp16_master_weights_and_grads", is_on, _OWN_ADAM, 'use "state_dtype": "bfloat16"'),
    Refusal("compile.deepcompile", is_on, _UNCHECKED, "remove it, and keep engine.compile()"),
    Refusal("hybrid_engine.enabled", is_on, _UNCHECKED),
    SEQUENCE_PARALLEL,
    Refusal("amp.enabled", is_on, "hides Apex's loss scale", 'use "bf16", "fp16" or "torch_autocast"'),
    Refusal("sparse_gradients", is_on, _UNCHECKED),
    *(
        Refusal(block, _enables, _UNCHECKED, 'use "bf16" without it')
        for block in ("quantization", "hifloat8", "quantize_training", "compression_training")
    ),
)


def explain(what: str, reason: str, instead: str) -> str:
    return f"The Polyak optimizers do not run with DeepSpeed's {what}, which {reason}: {instead}."


def _refused_modes(config: Mapping[str, Any]) -> Iterator[str]:
    for path, applies, reason, instead in REFUSALS:
        if applies(value := setting(config, path)):
            yield explain(path if isinstance(value, Mapping) else f"{path}={value!r}", reason, instead)
    offloads = setting(config, "zero_optimization.offload_optimizer.device") == "cpu"
    if bf16_has(config, "bf16_master_weights_and_grads") and (
        offloads or not bf16_has(config, "bf16_optimizer_states")
    ):
        instead = "add bf16_optimizer_states, and do not offload the optimizer"
        yield explain("bf16.bf16_master_weights_and_grads in this form", _OWN_ADAM, instead)


def rule_named(name: Any) -> Rule | None:
    """The optimizer that a config's `type` names, in any letter case, if it is one of ours."""
    spelling = re.sub("^sps[-_]", "sps", str(name).lower())
    return next((rule for rule in RULES if rule.__name__.lower() == spelling), None)


def refuse_misspelling(name: Any) -> None:
    if str(name).lower().startswith("sps") and rule_named(name) is None:
        names = {rule.__name__.lower(): rule.__name__ for rule in RULES}
        close = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0)[0]
        raise ValueError(f'There is no optimizer of type "{name}": did you mean "{names[close]}"?')


def optimizer_options(params: Mapping[str, Any] | None) -> dict[str, Any]:
    """A config's `optimizer.params` as keyword arguments. "auto" stands for the default."""
    if not isinstance(params, Mapping | None):
        raise TypeError(f'optimizer.params is {params!r}: write an object, such as {{"weight_decay": 0.1}}.')
    options = {}
    for name, value in (params or {}).items():
        if name in _FIXED and value != "auto" and is_on(value) != _FIXED[name]:
            raise ValueError(
                f"optimizer.params.{name}={value!r} has no counterpart: the Polyak optimizers behave as "
                f"AdamW does with {name}={_FIXED[name]}. Remove it."
            )
        automatic = name in _ARGUMENTS and value in ("auto", ["auto", "auto"])
        if not (automatic or name in _FIXED or name in _IMPLEMENTATION):
            options[name] = _number(value)
    if "target" in options:
        options["target"] = from_config(options["target"])
    if isinstance(dtype := options.get("state_dtype"), str):
        options["state_dtype"] = _DTYPES.get(dtype.lower().removeprefix("torch."))
        if options["state_dtype"] is None:
            raise ValueError(f'state_dtype="{dtype}" is not valid: use "bfloat16", "float32" or "float64".')
    return options


def _check_scheduler(config: Mapping[str, Any], owner: str) -> None:
    if (kind := setting(config, "scheduler.type")) in _PEAKS:
        name, default = _PEAKS[kind]
        given = _number(setting(config, f"scheduler.params.{name}"))
        given = default if given is None else given
        peaks = [p for p in (given if isinstance(given, tuple) else [given]) if isinstance(p, int | float)]
        if peaks:
            refuse_adam_lr(owner, max(peaks), f"scheduler.params.{name}")


def check_config(config: Mapping[str, Any]) -> Rule | None:
    """Raise a ValueError or TypeError that names what a Polyak optimizer cannot run with.

    Returns the optimizer that the config names, or None if it leaves that to the script or names another.
    """
    name = setting(config, "optimizer.type")
    refuse_misspelling(name)
    if refused := list(_refused_modes(config)):
        raise ValueError("\n".join(refused))
    rule = rule_named(name)
    if rule is not None:
        rule([torch.zeros(1, device="cpu")], **optimizer_options(setting(config, "optimizer.params")))
    _check_scheduler(config, "A Polyak optimizer" if rule is None else rule.__name__)
    return rule
