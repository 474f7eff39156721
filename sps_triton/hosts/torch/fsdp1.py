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
_HELD = ("_shard_param_infos", "_shapes", "_params", "_param_extensions")
FLAT = HOST.uses("FlatParameter", *_HELD, why="They say what it holds.")
_FSDP = "torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel"


@HOST.patch(
    "torch.distributed.fsdp._flat_param:FlatParamHandle.init_flat_param_attributes",
    why="Nothing else says that these plain tensors are shards.",
    otherwise="The first step's check of replicas stops the run.",
)
def _declare(original: Original[None], handle: Any, *args: object, **kwargs: object) -> None:
    """Runs once for each flat parameter, before its first forward."""
    original(handle, *args, **kwargs)
    flat = getattr(handle, "flat_param", None)
    if PolyakOptimizer.live:
        FLAT.require(flat)
    places = [_place(info) for info in getattr(flat, "_shard_param_infos", ())]
    # Under tensor parallelism a flat parameter mixes shards and replicas, which that same check refuses.
    if flat is not None and places and not any(flat._param_extensions):
        groups = (handle.process_group,) * handle.uses_sharded_strategy
        sharding.declare_split(flat, groups, list(zip(flat._shapes, places, strict=True)))
        for parameter, shape in zip(flat._params or (), flat._shapes, strict=False):
            sharding.declare_split(parameter, groups, [(shape, slice(None))])


def _place(info: Any) -> slice:
    """Where one of the model's tensors lies in this rank's shard."""
    start = info.offset_in_shard
    return slice(start, start + info.numel_in_shard) if info.in_shard else slice(0)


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
def _saved(original: Original[object], model: Module, optim: object, *args: Any, **kwargs: Any) -> object:
    if ours := find_optimizer(optim):
        ours.state_of([p for p in ours.parameters() if p.requires_grad and p.numel()])
    return original(model, optim, *args, **kwargs)
