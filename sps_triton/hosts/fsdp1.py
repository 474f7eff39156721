"""FSDP1, whose shards are plain tensors and which clips gradients by itself. FSDP2 needs no adapter."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import sharding
from ..engine import clipping
from ..optim import find_optimizer
from .patching import Host

HOST = Host("torch")


def install(module: ModuleType) -> None:
    # Should the first patch find no place, the first step's check of replicas stops the run.
    HOST.patch(getattr(module, "FlatParamHandle", module), "init_flat_param_attributes", _declare)
    wrapper = getattr(module, "FullyShardedDataParallel", module)
    HOST.patch(wrapper, "clip_grad_norm_", _clip_grad_norm)
    HOST.patch(wrapper, "optim_state_dict", _optim_state_dict)


def _declare(original: Callable[..., None], handle: Any, *args: Any, **kwargs: Any) -> None:
    """Runs once for each flat parameter, before its first forward."""
    original(handle, *args, **kwargs)
    flat = getattr(handle, "flat_param", None)
    # Under tensor parallelism a flat parameter mixes shards and replicas, which that same check refuses.
    mixed = any(getattr(flat, "_param_extensions", ()))
    if flat is not None and getattr(handle, "uses_sharded_strategy", False) and not mixed:
        for parameter in [flat, *(getattr(flat, "_params", None) or ())]:
            sharding.declare_split(parameter, handle.world_size)


def _clip_grad_norm(
    original: Callable[..., Tensor], model: Any, max_norm: float, *args: Any, **kwargs: Any
) -> Tensor:
    parameters = list(model.parameters())
    others = clipping.clippable(parameters)
    if len(others) == len(parameters):
        return original(model, max_norm, *args, **kwargs)
    norm = original(model, math.inf, *args, **kwargs)
    torch.nn.utils.clip_grads_with_norm_(others, max_norm, norm)
    return norm


def _optim_state_dict(original: Callable[..., Any], model: Any, optim: Any, *args: Any, **kwargs: Any) -> Any:
    """A sharded load fills only the tensors that a new optimizer's dict has, and drops the rest silently."""
    if (ours := find_optimizer(optim)) is not None:
        parameters = ours.parameters()
        ours.state_of(
            [parameter for parameter in parameters if parameter.requires_grad and parameter.numel()]
        )
    return original(model, optim, *args, **kwargs)
