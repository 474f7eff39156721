"""Writes a step's options into the buffer that the kernels read."""

import math
from collections.abc import Mapping, Sequence
from operator import is_not

import torch
from torch import Tensor

from ..directions.direction import Direction
from ..formulas.records import GROUP_WIDTH, SETTINGS_WIDTH, Settings
from ..kernels.table import upload
from .options import ParamGroup, check, check_group, refuse_adam_lr

_SLOTS = {name: slot for slot, name in enumerate(Settings._fields)}
# `lr` comes first in each group's row.
_RATES = slice(SETTINGS_WIDTH, None, GROUP_WIDTH)


def _options(groups: Sequence[ParamGroup], defaults: ParamGroup) -> list[object]:
    """What the checks and the direction read, but for `lr`, which a scheduler replaces at each step."""
    names = [name for name in defaults if name != "lr"]
    found: list[object] = []
    for group in groups:
        found += group
        found += map(group.__getitem__, names)
        # A list may be edited, and so may a tensor, whose number is therefore read at each step.
        if isinstance(betas := group.get("betas"), list | tuple):
            found += [float(beta) if type(beta) is Tensor else beta for beta in betas]
    return found


class SettingsBuffer:
    """Sends the numbers only when one has changed. Those that are tensors are copied on the device."""

    def __init__(self, owner: str, direction: Direction) -> None:
        self._owner, self._direction = owner, direction
        self._checked: list[object] = []
        self._values: list[float] = []
        self._sent: tuple[object, Tensor] | None = None

    def _of_groups(self, groups: Sequence[ParamGroup], defaults: ParamGroup) -> list[float]:
        """The values that the options give, checked and worked out again only if one was replaced."""
        options = _options(groups, defaults)
        if len(options) != len(self._checked) or any(map(is_not, options, self._checked)):
            first = groups[0]
            values = [0.0] * SETTINGS_WIDTH
            for group in groups:
                check_group(group, first, defaults)
                values += self._direction.read(group)
            if "max_lr" in first:  # OneCycleLR leaves its peak in the groups
                refuse_adam_lr(self._owner, max(float(group.get("max_lr", 0)) for group in groups), "max_lr")
            values[_SLOTS["warmup_steps"]] = -1 if first["warmup_steps"] is None else first["warmup_steps"]
            values[_SLOTS["max_step"]] = first["max_step"] or math.inf
            self._checked, self._values = options, values
        return self._values.copy()

    def write(
        self,
        groups: Sequence[ParamGroup],
        defaults: ParamGroup,
        step: Mapping[str, float | Tensor],
        device: torch.device,
    ) -> Tensor:
        """The buffer for `groups`, with this step's own fields of `Settings`."""
        values = self._of_groups(groups, defaults)
        changing = {_SLOTS[name]: value for name, value in step.items()}
        for slot, group in zip(range(len(values))[_RATES], groups, strict=True):
            check(group, ("lr",))
            changing[slot] = group["lr"]
        tensors = {slot: value for slot, value in changing.items() if isinstance(value, Tensor)}
        for slot, value in changing.items():
            values[slot] = 0.0 if isinstance(value, Tensor) else value
        values[_SLOTS["top_lr"]] = max(values[_RATES])
        values[_SLOTS["least_lr"]] = min(filter(None, values[_RATES]), default=math.inf)

        content = values, list(tensors), device
        if self._sent is None or self._sent[0] != content:
            self._sent = content, upload(values, torch.float64, device)
        buffer = self._sent[1]
        for slot, tensor in tensors.items():
            buffer[slot] = tensor.reshape(())
        if max(tensors, default=0) >= SETTINGS_WIDTH:
            rates = buffer[_RATES]
            buffer[_SLOTS["top_lr"]] = rates.max()
            if len(groups) > 1:
                buffer[_SLOTS["least_lr"]] = rates.where(rates > 0, math.inf).min()
        return buffer
