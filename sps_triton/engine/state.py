"""The tensors kept for each parameter: `exp_avg` is d = z − x, and `exp_avg_sq` is v.

They have Adam's names because DeepSpeed's checkpoint converters know no others.
"""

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
