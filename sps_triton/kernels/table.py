"""The table through which one launch reaches any number of tensors."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..directions.direction import Direction
from ..formulas.primitives import Formula
from ..formulas.rounding import BFLOAT16, FLOAT16, WIDE

# One int64 row for each tensor. Gradients can move at every step, so their addresses are kept apart.
X_ADDRESS, D_ADDRESS, V_ADDRESS, SCALES_ADDRESS, SIZE, GROUP, COPIES, SEED, ROW_WIDTH = range(9)

_TYPECODES = {torch.int64: "q", torch.float64: "d"}


@dataclass(frozen=True, kw_only=True)
class Signature:
    """What all tensors of one launch share, and a kernel is compiled for."""

    x: torch.dtype
    g: torch.dtype
    state: torch.dtype
    direction: Direction
    exact: bool
    """Whether the reduce reads the state as well as the gradient."""

    @property
    def terms(self) -> Formula:
        return self.direction.measure if self.exact else self.direction.estimate

    @property
    def states(self) -> tuple[int, int]:
        """How many state tensors the reduce reads, and how many the update does."""
        kept = len(self.direction.state)
        return kept * self.exact, kept

    @property
    def packed(self) -> bool:
        return self.state == torch.int8

    @property
    def real(self) -> torch.dtype:
        """The type of the arithmetic."""
        return torch.float64 if torch.float64 in (self.x, self.state) else torch.float32


def storage(dtype: torch.dtype) -> int:
    return {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}.get(dtype, WIDE)


def capturing(device: torch.device) -> bool:
    """Whether work on `device` is being recorded into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def upload(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`values` as a new tensor on `device`, without waiting for it."""
    return _send(torch.frombuffer(array(_TYPECODES[dtype], values), dtype=dtype), device)


def _send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return tensor
    pinned = tensor.pin_memory()
    sent = pinned.to(device, non_blocking=True)
    if capturing(device):
        vars(sent)["source"] = pinned  # each replay copies from it again
    return sent


def grid(sizes: Sequence[int], device: torch.device, *, unit: int, most: int) -> tuple[torch.Tensor, int]:
    """The tensors cut into chunks, one for each program: each one's row and place in it, and their length.

    That is a multiple of `unit`, so large that there are at most `most` and one for each tensor.
    """
    chunk = unit * -(-sum(sizes) // (unit * most))
    # Not in torch, whose threads would hang in a forked process.
    counts = (np.array(sizes) + chunk - 1) // chunk
    row = np.repeat(np.arange(len(counts)), counts)
    part = np.arange(len(row)) - (counts.cumsum() - counts)[row]
    return _send(torch.from_numpy(np.stack([row, part], axis=1).astype(np.int32)), device), chunk
