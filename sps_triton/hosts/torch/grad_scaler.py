"""GradScaler: the kernels divide by its scale, and a step that overflowed is skipped on the device."""

from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from ...engine.window import UNSCALED
from ...optim import PolyakOptimizer, find_optimizer
from ..registry import Host, Original, shadowed

HOST = Host("torch")
GIVEN = HOST.uses("Optimizer", "grad_scale", "found_inf", why="`GradScaler.step` hands these to the step.")
STAGES = HOST.uses("GradScaler", "_per_optimizer_states", why="A subclass's `unscale_` must run, and once.")
_SCALED = {"why": "A scaled loss looks like any other.", "otherwise": "A scaled loss is not refused."}


@HOST.patch("torch.amp.grad_scaler:GradScaler.scale", **_SCALED)
@HOST.patch("torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler.scale", **_SCALED)
def _scale(original: Original[object], scaler: GradScaler, outputs: object) -> object:
    scaled = original(scaler, outputs)
    if isinstance(scaled, Tensor) and scaled is not outputs:
        setattr(scaled, UNSCALED, outputs)
    return scaled


@HOST.patch(
    "torch.amp.grad_scaler:GradScaler.step",
    why="The step unscales, and skips an overflow, without a wait for the device.",
    otherwise="The scaler does both, and `opt.backward(scaler=)` is refused.",
)
def _step(
    original: Original[object], scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any
) -> object:
    if (ours := find_optimizer(optimizer)) is None or not scaler.is_enabled():
        return original(scaler, optimizer, *args, **kwargs)
    if type(scaler).unscale_ is not GradScaler.unscale_:  # ShardedGradScaler's ranks agree on overflows there
        STAGES.require(scaler)
        if scaler._per_optimizer_states[id(optimizer)]["stage"].name == "READY":
            scaler.unscale_(optimizer)
    # This flag leaves both jobs to the optimizer. If that is a wrapper of ours, the scaler does them.
    with shadowed(ours, _step_supports_amp_scaling=True), shadowed(ours.window, grad_scale=1.0):
        if ours is not optimizer:
            return original(scaler, optimizer, *args, **kwargs)
        try:
            with ours.register_step_pre_hook(_read_scale):
                return original(scaler, optimizer, *args, **kwargs)
        finally:  # after an error the scaler leaves them, and would multiply into the old scale
            for name in GIVEN.names:
                vars(ours).pop(name, None)


def _read_scale(optimizer: PolyakOptimizer, *_: object) -> None:
    GIVEN.require(optimizer)
    scale, found_inf = (getattr(optimizer, name) for name in GIVEN.names)
    overflow = torch.as_tensor(found_inf) > 0
    optimizer.window.grad_scale = torch.where(overflow, torch.nan, 1.0 if scale is None else scale)
