"""The scalars that outlive a step: one buffer on the device, and their record in the parameter groups."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

import torch
from torch import Tensor

from ..directions.direction import Options
from ..formulas.records import MOVE_WIDTH, Move, Run
from ..rules.rule import Rule
from . import formats
from .options import ParamGroup

_SKIP_RUN = Move._fields.index("skip_run")
_GRAD_NORM = MOVE_WIDTH + Run._fields.index("grad_norm")


class Stats(TypedDict):
    step: int
    skipped: int
    step_size: float
    bound: str
    fresh: bool
    loss: float
    target: float
    gap: float
    grad_norm: float


class Tracker:
    """Every group carries the record, because hosts save and restore groups one at a time."""

    def __init__(self, owner: str, rule: Rule) -> None:
        self.rule = rule
        self.loads = 0
        """How often the values have been replaced as a whole."""
        self._owner = owner
        self.idle: dict[str, float] = {}  # those that no kernel reads
        self.buffer = torch.zeros(MOVE_WIDTH + len(self._names), dtype=torch.float64, device="cpu")
        self._required = self._names
        self._note()

    @property
    def _names(self) -> tuple[str, ...]:
        return Run._fields + self.rule.state

    def on(self, device: torch.device) -> Tensor:
        if self.buffer.device != device:
            self.buffer = self.buffer.to(device)
        return self.buffer

    def values(self, copy: Tensor | None = None) -> dict[str, float]:
        """All that is saved, by name. This waits for the device, unless it is given a copy of the buffer."""
        numbers = (self.buffer if copy is None else copy).tolist()[MOVE_WIDTH:]
        return self.idle | dict(zip(self._names, numbers, strict=False))

    def bound(self, values: Mapping[str, float]) -> str:
        names = dict(enumerate(("max_step", *self.rule.bounds), -1))
        return names.get(int(values["bound"]), "") if values["step"] else ""

    def replace(self, values: Mapping[str, float], rule: Rule | None = None) -> None:
        """Go on from `values`, of which a missing one is zero, and under `rule` if that is given."""
        self.rule, self.idle = rule or self.rule, dict(values)
        numbers = [0.0] * MOVE_WIDTH + [self.idle.pop(name, 0.0) for name in self._names]
        # In place if the length allows, since a CUDA graph may hold the address.
        self.buffer.resize_(len(numbers)).copy_(torch.tensor(numbers, dtype=torch.float64, device="cpu"))
        self.loads += 1

    def stats(self) -> Stats:
        values = self.values()
        return Stats(
            step=int(values["step"]),
            skipped=int(values["skipped"]),
            step_size=values["step_size"],
            bound=self.bound(values),
            fresh=bool(values.get("fresh")),
            loss=values["loss"],
            target=values["target"],
            gap=values["loss"] - values["target"],
            grad_norm=values["grad_norm"],
        )

    def skipped(self) -> Tensor:
        """Whether the last step was skipped. Like `grad_norm`, this stays on the device."""
        return self.buffer[_SKIP_RUN] > 0

    def grad_norm(self) -> Tensor:
        """The norm of the last step's gradient, or infinity if that step was skipped."""
        return torch.where(self.skipped(), torch.inf, self.buffer[_GRAD_NORM].float())

    def _note(self) -> None:
        values = self.values()
        self._step, self._recorded = int(values["step"]), formats.entries(values)

    def stamp(self, group: ParamGroup) -> None:
        group.update(optimizer=self._owner, format=formats.FORMAT, step=self._step, tracker=self._recorded)

    def record(self, groups: Sequence[ParamGroup]) -> None:
        """Write the present values into the groups, as plain numbers."""
        self.follow(groups)
        self._note()
        for group in groups:
            self.stamp(group)

    def follow(self, groups: Sequence[ParamGroup]) -> None:
        """Take up a record that was put into the groups: some hosts load without `load_state_dict`."""
        loaded = next((g for g in groups if g.get("tracker", self._recorded) is not self._recorded), None)
        if loaded is None:
            return
        self.replace(self.check(loaded))
        self._note()
        for group in groups:
            formats.upgrade_options(group)
            self.stamp(group)

    def check(self, group: Options) -> dict[str, float]:
        """A saved group's scalars, unless this optimizer cannot continue from them."""
        return formats.scalars_of(group, self._owner, self._required)
