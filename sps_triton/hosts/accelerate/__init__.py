"""Accelerate: `accelerator.backward` gives the loss, and `prepare` the module that a target binds to."""

import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...optim import PolyakOptimizer, find_optimizer
from .. import deepspeed_auto, students
from ..patching import Host
from . import reach

HOST = Host("accelerate")

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
# What `prepare` returned. The accelerator's own list has the models inside their wrappers.
_modules: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Module]] = weakref.WeakKeyDictionary()


def install(module: ModuleType) -> None:
    accelerator = getattr(module, "Accelerator", None) or module
    for name in ("prepare", "prepare_model", "prepare_optimizer"):
        HOST.patch(accelerator, name, _prepare)
    HOST.patch(accelerator, "backward", _backward)
    HOST.patch(accelerator, "_prepare_deepspeed", _prepare_deepspeed)
    if getattr(module, "is_deepspeed_available", lambda: True)():  # the next name exists only then
        HOST.patch(module, "map_pytorch_optim_to_deepspeed", _keep_ours)


def compute_dtype(accelerator: Any) -> torch.dtype | None:
    return _DTYPES.get(accelerator.mixed_precision)


def _optimizers(accelerator: Any) -> list[PolyakOptimizer]:
    """Ours, but for those whose losses a DeepSpeed engine takes itself."""
    found = map(find_optimizer, getattr(accelerator, "_optimizers", ()))
    ours = list(dict.fromkeys(optimizer for optimizer in found if optimizer is not None))
    return [] if ours and accelerator.distributed_type == "DEEPSPEED" else ours


def _prepare(original: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(given, torch.optim.Optimizer) and find_optimizer(given) for given in args):
        HOST.require(accelerator, "_optimizers")
        if accelerator.distributed_type in ("MEGATRON_LM", "XLA"):
            raise RuntimeError(
                f"sps-triton does not support Accelerate's {accelerator.distributed_type.value} backend: use "
                "DDP, FSDP or DeepSpeed."
            )
    result = original(accelerator, *args, **kwargs)
    modules = _modules.setdefault(accelerator, weakref.WeakSet())
    modules.update(
        item
        for item in (result if isinstance(result, tuple | list) else [result])
        if isinstance(item, Module)
    )
    for optimizer in _optimizers(accelerator):
        optimizer.check_backend()
        for module in modules:
            if reach.trains(optimizer, module):
                students.bind(optimizer, module, compute_dtype(accelerator))
            if _contested(accelerator):
                reach.watch(module)
    return result


def _contested(accelerator: Any) -> bool:
    """Whether a backward may be meant for another optimizer."""
    return len(set(accelerator._optimizers)) > 1 or len(_modules.get(accelerator, ())) > 1


def _backward(
    original: Callable[..., None], accelerator: Any, loss: Tensor, *args: Any, **kwargs: Any
) -> None:
    optimizers = _optimizers(accelerator)
    if optimizers and _contested(accelerator):
        optimizers = reach.reached(optimizers, loss)
    for optimizer in optimizers:
        window, divisor = optimizer.window, accelerator.gradient_accumulation_steps
        students.give_target(optimizer, loss)
        if divisor > 1:
            window.divide_next_target(divisor)
        window.add(loss if divisor == 1 else loss.detach() / divisor)
    return original(accelerator, loss, *args, **kwargs)


def _prepare_deepspeed(original: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    config = getattr(accelerator.deepspeed_plugin, "deepspeed_config", {})
    if deepspeed_auto.names_ours(config):
        deepspeed_auto.use_our_defaults(config)
    return original(accelerator, *args, **kwargs)


def _keep_ours(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """With offload, Accelerate swaps any optimizer for DeepSpeed's CPU Adam."""
    return optimizer if isinstance(optimizer, PolyakOptimizer) else original(optimizer, *args, **kwargs)
