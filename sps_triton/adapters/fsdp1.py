"""FSDP1, whose shards are plain tensors and which clips gradients by itself. FSDP2 needs no adapter."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import sharding
from ..optim import clipping
from .patching import Host

HOST = Host("torch", "2.11 to 2.13")


def install(module: ModuleType) -> None:
    # Should the first patch find no place, the first step's check of replicas stops the run.
    HOST.patch(getattr(module, "FlatParamHandle", module), "init_flat_param_attributes", _declare)
    HOST.patch(getattr(module, "FullyShardedDataParallel", module), "clip_grad_norm_", _clip_grad_norm)


def _declare(original: Callable[..., None], handle: Any) -> None:
    """Runs once for each flat parameter, before its first forward."""
    original(handle)
    flat = handle.flat_param
    # Under tensor parallelism a flat parameter mixes shards and replicas, which that same check refuses.
    if getattr(handle, "uses_sharded_strategy", False) and not any(getattr(flat, "_param_extensions", ())):
        for parameter in [flat, *(getattr(flat, "_params", None) or ())]:
            sharding.declare_split(parameter, handle.world_size)


def _clip_grad_norm(
    original: Callable[..., Tensor], model: Any, max_norm: float, norm_type: float = 2.0
) -> Tensor:
    parameters = list(model.parameters())
    others = clipping.clippable(parameters)
    if len(others) == len(parameters):
        return original(model, max_norm, norm_type)
    norm = original(model, math.inf, norm_type)
    torch.nn.utils.clip_grads_with_norm_(others, max_norm, norm)
    return norm
