"""The modes of DeepSpeed that a config can turn on, and that cannot give the weights of one process."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from .values import bf16_has, is_on, number, setting


def _given(value: Any) -> bool:
    return value is not None


def _nvme(value: Any) -> bool:
    return value == "nvme"


def _compares(test: Callable[[float], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(number(value), int | float) and test(number(value))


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


def refused_modes(config: Mapping[str, Any]) -> Iterator[str]:
    for path, applies, reason, instead in REFUSALS:
        if applies(value := setting(config, path)):
            yield explain(path if isinstance(value, Mapping) else f"{path}={value!r}", reason, instead)
    offloads = setting(config, "zero_optimization.offload_optimizer.device") == "cpu"
    if bf16_has(config, "bf16_master_weights_and_grads") and (
        offloads or not bf16_has(config, "bf16_optimizer_states")
    ):
        instead = "add bf16_optimizer_states, and do not offload the optimizer"
        yield explain("bf16.bf16_master_weights_and_grads in this form", _OWN_ADAM, instead)
