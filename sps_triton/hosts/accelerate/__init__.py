"""Accelerate: `accelerator.backward` gives the loss, and `prepare` the module that a target binds to."""

from functools import partial
from typing import Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ...optim import PolyakOptimizer, find_optimizer
from ...targets import students
from .. import reach
from ..deepspeed.config import resolve_auto
from ..registry import Host, Original

HOST = Host("accelerate")
PREPARED = HOST.uses("Accelerator", "_optimizers", why="These get the losses of its `backward`.")
_OVERFLOWS = "It takes a call of `step` to mean that nothing overflowed."
STEPPED = HOST.replaces("AcceleratedOptimizer", "_accelerate_step_called", why=_OVERFLOWS)
_ACCELERATOR = "accelerate.accelerator:Accelerator"
_BINDS = "It binds a target to the prepared model, and keeps Adam out of a DeepSpeed config."
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


class Accelerator(Protocol):
    _optimizers: list[Optimizer]
    distributed_type: str
    mixed_precision: str
    gradient_accumulation_steps: int


def compute_dtype(accelerator: Accelerator) -> torch.dtype | None:
    return _DTYPES.get(accelerator.mixed_precision)


def _optimizers(accelerator: Accelerator) -> list[PolyakOptimizer]:
    """Ours, but for those whose losses a DeepSpeed engine takes itself."""
    found = map(find_optimizer, getattr(accelerator, "_optimizers", ()))
    ours = list(dict.fromkeys(optimizer for optimizer in found if optimizer is not None))
    return [] if ours and accelerator.distributed_type == "DEEPSPEED" else ours


def _modules(accelerator: Accelerator) -> WeakKeyDictionary[Module, object]:
    """What `prepare` returned, each with its `reach.stamp` hook. The accelerator lists them unwrapped."""
    return vars(accelerator).setdefault("_polyak_modules", WeakKeyDictionary())


def _contested(accelerator: Accelerator) -> bool:
    """Whether a backward may be meant for another optimizer."""
    return len(set(accelerator._optimizers)) > 1 or len(_modules(accelerator)) > 1


@HOST.patch(f"{_ACCELERATOR}.prepare", why=_BINDS)
@HOST.patch(f"{_ACCELERATOR}.prepare_model", why=_BINDS)
@HOST.patch(f"{_ACCELERATOR}.prepare_optimizer", why=_BINDS)
def _prepare(original: Original[object], accelerator: Accelerator, *args: object, **kwargs: object) -> object:
    config = getattr(getattr(accelerator, "deepspeed_plugin", None), "deepspeed_config", {})
    resolve_auto(config)
    if any(isinstance(given, Optimizer) and find_optimizer(given) for given in [*args, *kwargs.values()]):
        HOST.require()
        PREPARED.require(accelerator)
        if accelerator.distributed_type in ("MEGATRON_LM", "XLA"):
            raise RuntimeError("sps-triton does not support Megatron-LM or XLA: use DDP, FSDP or DeepSpeed.")
        config["zero_force_ds_cpu_optimizer"] = False  # with offload, CPU Adam would take our place
    result, modules = original(accelerator, *args, **kwargs), _modules(accelerator)
    for item in result if isinstance(result, tuple | list) else [result]:
        if isinstance(item, Module):
            modules.setdefault(item, None)
        elif isinstance(item, Optimizer) and getattr(item, "scaler", None) and (ours := find_optimizer(item)):
            _report_skips(item, ours)
    for optimizer in _optimizers(accelerator):
        optimizer.check_backend()
        for module in list(modules):
            if reach.trains(optimizer, module):
                optimizer.trains_in(module)
                students.bind(optimizer, module, compute_dtype(accelerator))
        if _contested(accelerator):
            reach.stamp_all(modules)
    return result


def _report_skips(prepared: Optimizer, optimizer: PolyakOptimizer) -> None:
    """Make `step_was_skipped` true, and so the scheduler wait. As with AdamW, this waits for the device."""

    def after_step(*_: object) -> None:
        vars(prepared)["_accelerate_step_called"] &= not optimizer.tracker.skipped()

    if "_polyak_reports" not in vars(prepared):
        STEPPED.require(prepared)
        vars(prepared)["_polyak_reports"] = True
        optimizer.register_step_post_hook(after_step)


@HOST.patch(f"{_ACCELERATOR}.backward", why="The step needs the loss.")
def _backward(original: Original[None], accelerator: Accelerator, loss: Tensor, **kwargs: object) -> None:
    ours, divisor = _optimizers(accelerator), accelerator.gradient_accumulation_steps
    reached = reach.reached(ours, loss) if ours and _contested(accelerator) else ours
    for optimizer in reached:
        students.give_target(optimizer, loss)
    reach.hand_over(partial(original, accelerator, loss, **kwargs), loss, ours, reached, divisor)
