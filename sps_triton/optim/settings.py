"""Writes a step's options into the buffer that the kernels read."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.table import upload
from ..rules import slots
from .options import check_group


def _row(group: Mapping[str, Any]) -> list[Any]:
    momentum, beta2 = group["betas"] if "betas" in group else (group.get("momentum", 0.0), 0.0)
    averaging = momentum == "average"
    row: list[Any] = [0.0] * slots.GROUP_WIDTH
    row[slots.LR] = group["lr"]
    row[slots.WEIGHT_DECAY] = group["weight_decay"]
    row[slots.MOMENTUM] = 0.0 if averaging else momentum
    row[slots.AVERAGING] = averaging
    row[slots.BETA2] = beta2
    row[slots.LOG_BETA2] = math.log(beta2) if beta2 else -math.inf
    row[slots.EPS] = group.get("eps", 0.0)
    return row


class Settings:
    """Sends the numbers only when one has changed. Those that are tensors are copied on the device."""

    def __init__(self) -> None:
        self.safeguard = True
        self._sent: tuple[list[float], torch.device, Tensor] | None = None

    def write(
        self,
        groups: Sequence[Mapping[str, Any]],
        defaults: Mapping[str, Any],
        step: Mapping[int, float | Tensor],
        device: torch.device,
    ) -> Tensor:
        """The buffer for `groups`, with the values in `step` at their slots."""
        first = groups[0]
        values: list[Any] = [0.0] * slots.FIRST_GROUP
        for group in groups:
            check_group(group, first, defaults)
            values += _row(group)
        values[slots.SAFEGUARD] = self.safeguard = first["safeguard"]
        values[slots.WARMUP_STEPS] = first["warmup_steps"]
        values[slots.MAX_STEP] = first["max_step"] or math.inf
        values[slots.SCALED_DECAY] = "betas" not in defaults
        for slot, value in step.items():
            values[slot] = value

        tensors = {slot: value for slot, value in enumerate(values) if isinstance(value, Tensor)}
        for slot in tensors:
            values[slot] = 0.0
        rates = slice(slots.FIRST_GROUP + slots.LR, None, slots.GROUP_WIDTH)
        values[slots.TOP_LR] = max(values[rates])
        if self._sent is None or self._sent[:2] != (values, device):
            self._sent = values, device, upload(values, torch.float64, device)
        buffer = self._sent[2]
        for slot, tensor in tensors.items():
            buffer[slot] = tensor.reshape(())
        if tensors:
            buffer[slots.TOP_LR] = buffer[rates].max()
        return buffer
