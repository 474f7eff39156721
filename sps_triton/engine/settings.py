"""Writes a step's options into the buffer that the kernels read."""

import math
from collections.abc import Mapping, Sequence
from operator import is_not
from typing import Any

import torch
from torch import Tensor

from ..kernels.table import upload
from ..rules import slots
from .options import check, check_group

_RATES = slice(slots.FIRST_GROUP + slots.LR, None, slots.GROUP_WIDTH)


def _row(group: Mapping[str, Any]) -> list[Any]:
    momentum, beta2 = group["betas"] if "betas" in group else (group.get("momentum", 0.0), 0.0)
    averaging = momentum == "average"
    row: list[Any] = [0.0] * slots.GROUP_WIDTH
    row[slots.WEIGHT_DECAY] = group["weight_decay"]
    row[slots.MOMENTUM] = 0.0 if averaging else momentum
    row[slots.AVERAGING] = averaging
    row[slots.BETA2] = beta2
    row[slots.LOG_BETA2] = math.log(beta2) if beta2 else -math.inf
    row[slots.EPS] = group.get("eps", 0.0)
    return row


def _options(groups: Sequence[Mapping[str, Any]], defaults: Mapping[str, Any]) -> list[Any]:
    """The objects that `check_group` and `_row` read, but for `lr`, which a scheduler replaces each step."""
    names = [name for name in defaults if name != "lr"]
    found: list[Any] = []
    for group in groups:
        found += group
        found += map(group.__getitem__, names)
        if isinstance(betas := group.get("betas"), list):
            found += betas
    return found


class Settings:
    """Sends the numbers only when one has changed. Those that are tensors are copied on the device."""

    def __init__(self) -> None:
        self.safeguard = True
        self._checked: list[Any] = []
        self._values: list[Any] = []
        self._sent: tuple[Any, Tensor] | None = None

    def _of_groups(self, groups: Sequence[Mapping[str, Any]], defaults: Mapping[str, Any]) -> list[Any]:
        """The values that the options give, checked and worked out again only if one was replaced."""
        options = _options(groups, defaults)
        if len(options) != len(self._checked) or any(map(is_not, options, self._checked)):
            first = groups[0]
            values: list[Any] = [0.0] * slots.FIRST_GROUP
            for group in groups:
                check_group(group, first, defaults)
                values += _row(group)
            values[slots.SAFEGUARD] = self.safeguard = first["safeguard"]
            values[slots.WARMUP_STEPS] = first["warmup_steps"]
            values[slots.MAX_STEP] = first["max_step"] or math.inf
            values[slots.SCALED_DECAY] = "betas" not in defaults
            self._checked, self._values = options, values
        return self._values.copy()

    def write(
        self,
        groups: Sequence[Mapping[str, Any]],
        defaults: Mapping[str, Any],
        step: Mapping[int, float | Tensor],
        device: torch.device,
    ) -> Tensor:
        """The buffer for `groups`, with the values in `step` at their slots."""
        values = self._of_groups(groups, defaults)
        changing = dict(step)
        for slot, group in zip(range(len(values))[_RATES], groups, strict=True):
            check(group, ("lr",))
            changing[slot] = group["lr"]
        tensors = {slot: value for slot, value in changing.items() if isinstance(value, Tensor)}
        for slot, value in changing.items():
            values[slot] = 0.0 if slot in tensors else value
        values[slots.TOP_LR] = max(values[_RATES])

        content = values, list(tensors), device
        if self._sent is None or self._sent[0] != content:
            self._sent = content, upload(values, torch.float64, device)
        buffer = self._sent[1]
        for slot, tensor in tensors.items():
            buffer[slot] = tensor.reshape(())
        if tensors:
            buffer[slots.TOP_LR] = buffer[_RATES].max()
        return buffer
