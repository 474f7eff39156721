"""FSDP1, whose shards are plain tensors and which clips gradients by itself. FSDP2 needs no adapter."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ... import sharding
from ...optim import PolyakOptimizer, find_optimizer
from ..registry import Host, Original
from . import clipping

HOST = Host("torch")
_FSDP = "torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel"


@HOST.patch(
    "torch.distributed.fsdp._flat_param:FlatParamHandle.init_flat_param_attributes",
    why="Nothing else says that these plain tensors are shards.",
    otherwise="The first step's check of replicas stops the run.",
)
def _declare(original: Original[None], handle: Any, *args: Any, **kwargs: Any) -> None:
    """Runs once for each flat parameter, before its first forward."""
    original(handle, *args, **kwargs)
    if PolyakOptimizer.live:
        HOST.require()
    flat = getattr(handle, "flat_param", None)
    # Under tensor parallelism a flat parameter mixes shards and replicas, which that same check refuses.
    mixed = any(getattr(flat, "_param_extensions", ()))
    if flat is not None and getattr(handle, "uses_sharded_strategy", False) and not mixed:
        for parameter in [flat, *(getattr(flat, "_params", None) or ())]:
            sharding.declare_split(parameter, handle.world_size)


@HOST.patch(f"{_FSDP}.clip_grad_norm_", why="It leaves our gradients alone.")
def _clip_grad_norm(
    original: Original[Tensor], model: Module, max_norm: float, *args: Any, **kwargs: Any
) -> Tensor:
    parameters = list(model.parameters())
    others = clipping.clippable(parameters)
    if len(others) == len(parameters):
        return original(model, max_norm, *args, **kwargs)
    norm = original(model, math.inf, *args, **kwargs)
    torch.nn.utils.clip_grads_with_norm_(others, max_norm, norm)
    return norm


@HOST.patch(f"{_FSDP}.optim_state_dict", why="A sharded load drops the state that is not made yet.")
def _optim_state_dict(
    original: Original[object], model: Module, optim: object, *args: Any, **kwargs: Any
) -> object:
    if (ours := find_optimizer(optim)) is not None:
        parameters = ours.parameters()
        ours.state_of(
            [parameter for parameter in parameters if parameter.requires_grad and parameter.numel()]
        )
    return original(model, optim, *args, **kwargs)
