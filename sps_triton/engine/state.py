"""The tensors that a direction keeps for each parameter: new ones, and saved ones."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..kernels.table import capturing
from . import packed
from .packed import Stretches

UNPREPARED = "Take one ordinary step before you capture the optimizer in a CUDA graph."


def new_state(
    parameter: Tensor, keys: tuple[str, ...], dtype: torch.dtype | None, stretches: Stretches
) -> dict[str, Tensor]:
    """Zeros, laid out as the parameter is."""
    if capturing(parameter.device):
        raise RuntimeError(UNPREPARED)
    if dtype == torch.int8:
        return packed.zeros(parameter, keys, stretches)
    if dtype is None:
        compact = parameter.dtype == torch.bfloat16
        dtype = parameter.dtype if compact else torch.promote_types(parameter.dtype, torch.float32)
    return {key: torch.zeros_like(parameter, dtype=dtype) for key in keys}


@torch.no_grad()
def restored_state(
    parameter: Tensor,
    saved: Mapping[str, Tensor],
    keys: tuple[str, ...],
    dtype: torch.dtype | None,
    stretches: Stretches,
) -> dict[str, Tensor]:
    """Saved state, in its own type unless one was asked for: torch would use the parameter's.

    A tensor is copied only if its type, device or layout has to change.
    """
    if dtype == torch.int8:
        return packed.pack(parameter, saved, keys, stretches)
    dtype = dtype or saved[keys[0]].dtype
    state = {key: saved[key].detach() for key in keys}
    for key, tensor in state.items():
        if tensor.dtype != dtype or _layout(tensor) != _layout(parameter):
            state[key] = torch.empty_like(parameter, dtype=dtype).copy_(tensor)
    return state


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return (
        tensor.device,
        tensor.stride(),
        *(getattr(tensor, name, None) for name in ("device_mesh", "placements")),
    )
