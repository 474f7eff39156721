"""The tensors kept for each parameter: `exp_avg` is d = z − x, and `exp_avg_sq` is v.

They have Adam's names because DeepSpeed's checkpoint converters know no others.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..kernels.table import capturing


def new_state(parameter: Tensor, keys: tuple[str, ...], dtype: torch.dtype | None) -> dict[str, Tensor]:
    """Zeros, laid out as the parameter is."""
    if capturing(parameter.device):
        raise RuntimeError("Take one ordinary step before you capture the optimizer in a CUDA graph.")
    if dtype is None:
        compact = parameter.dtype == torch.bfloat16
        dtype = parameter.dtype if compact else torch.promote_types(parameter.dtype, torch.float32)
    return {key: torch.zeros_like(parameter, dtype=dtype) for key in keys}


def check_saved(parameter: Tensor, saved: Mapping[str, Any], keys: tuple[str, ...]) -> None:
    for key in keys:
        tensor = saved.get(key)
        if not isinstance(tensor, Tensor) or tensor.shape != parameter.shape:
            found = f"has shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else "is missing"
            raise ValueError(
                f"The saved {key} of a parameter of shape {tuple(parameter.shape)} {found}: load the state "
                "into an optimizer over the same parameters, in the same order."
            )


def restored_state(
    parameter: Tensor, saved: Mapping[str, Any], keys: tuple[str, ...], dtype: torch.dtype | None
) -> dict[str, Tensor]:
    """A copy of saved state, in its own type unless one was asked for. torch would use the parameter's."""
    state = new_state(parameter, keys, dtype or saved[keys[0]].dtype)
    for key, tensor in state.items():
        tensor.copy_(saved[key])
    return state
