"""The scalars that outlive a step: one buffer on the device, and their record in the parameter groups."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..rules import slots
from ..rules.slots import STORED, TRACKER_WIDTH

# The version of what `state_dict` holds. A change to its keys, or to the stored slots, needs a migration.
FORMAT = 2
# Format 1 ends before the longest step. That is read as zero, and the next step sets it.
EARLIER_WIDTHS = {1: slots.PEAK_STEP}


class Tracker:
    """Every group carries the record, because hosts save and restore groups one at a time."""

    def __init__(self, owner: str) -> None:
        self.buffer = torch.zeros(TRACKER_WIDTH, dtype=torch.float64, device="cpu")
        self._owner = owner
        self._recorded: list[float] = [0.0] * STORED

    def on(self, device: torch.device) -> Tensor:
        if self.buffer.device != device:
            self.buffer = self.buffer.to(device)
        return self.buffer

    def stats(self) -> dict[str, float]:
        values = self.buffer.tolist()
        return {
            "step": int(values[slots.STEP]),
            "skipped": int(values[slots.SKIPPED]),
            "step_size": values[slots.LAST_STEP_SIZE],
            "loss": values[slots.LAST_LOSS],
            "target": values[slots.LAST_TARGET],
            "gap": values[slots.LAST_LOSS] - values[slots.LAST_TARGET],
            "grad_norm": values[slots.LAST_GRAD_NORM],
        }

    def skipped(self) -> Tensor:
        """Whether the last step was skipped. Like `grad_norm`, this stays on the device."""
        return self.buffer[slots.SKIP_RUN] > 0

    def grad_norm(self) -> Tensor:
        """The norm of the last step's gradient, or infinity if that step was skipped."""
        return torch.where(self.skipped(), torch.inf, self.buffer[slots.LAST_GRAD_NORM].float())

    def stamp(self, group: dict[str, Any]) -> None:
        step = int(self._recorded[slots.STEP])
        group.update(optimizer=self._owner, format=FORMAT, step=step, tracker=self._recorded)

    def record(self, groups: Sequence[dict[str, Any]]) -> None:
        """Write the present values into the groups, as plain numbers."""
        self.follow(groups)
        self._recorded = self.buffer[:STORED].tolist()
        for group in groups:
            self.stamp(group)

    def follow(self, groups: Sequence[dict[str, Any]]) -> None:
        """Take up a record that was put into the groups: some hosts load without `load_state_dict`."""
        loaded = next((g for g in groups if g.get("tracker", self._recorded) is not self._recorded), None)
        if loaded is None:
            return
        self.check(loaded)
        self._recorded = [*loaded["tracker"], *[0.0] * STORED][:STORED]
        values = self._recorded + [0.0] * (TRACKER_WIDTH - STORED)
        self.buffer.copy_(torch.tensor(values, dtype=torch.float64, device="cpu"))
        for group in groups:
            self.stamp(group)

    def check(self, group: Mapping[str, Any]) -> None:
        """Refuse a saved group that this optimizer did not write."""
        if group.get("optimizer") != self._owner:
            raise ValueError(
                f"This optimizer state was saved by {group.get('optimizer', 'another optimizer')}, and "
                f"{self._owner} cannot continue from it: load the model's weights alone and start a new "
                "optimizer."
            )
        if group.get("format") not in range(1, FORMAT + 1):
            raise ValueError(
                f"This optimizer state has format {group.get('format')}, and this version of sps-triton "
                f"reads up to format {FORMAT}: update sps-triton."
            )
        values = group.get("tracker")
        if not (
            isinstance(values, list | tuple) and len(values) == EARLIER_WIDTHS.get(group["format"], STORED)
        ):
            raise ValueError(f"This optimizer state is damaged: its tracker is {values!r}.")
