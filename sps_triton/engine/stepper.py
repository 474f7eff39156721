"""The three stages of a step: reduce, one all-reduce and the step size, update."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..backends.choice import Backend, scalar_stage
from ..backends.interface import Losses, Passes, Shards
from ..backends.plan import Plan
from ..directions.direction import Direction
from ..formulas.records import FIRST_REPLICA, SUMS_WIDTH
from ..kernels.table import capturing
from ..sharding import Groups, Ranks
from . import replicas
from .health import Health
from .settings import SettingsBuffer
from .state import UNPREPARED
from .tracker import Tracker


class Stepper:
    """Owns what lives on the device between steps, apart from the state of each parameter."""

    def __init__(self, owner: str, backend: Backend, direction: Direction, tracker: Tracker) -> None:
        self.replicas_verified = False
        self._owner, self._backend, self._direction, self._tracker = owner, backend, direction, tracker
        self._health = Health(owner, tracker)
        self._sums = torch.zeros(SUMS_WIDTH, dtype=torch.float64, device="cpu")
        self._captured: list[object] = []
        self._new_buffers()

    def _new_buffers(self) -> None:
        self.settings = SettingsBuffer(self._owner, self._direction)
        self.plan: Passes = Plan(self._backend, self._direction)

    def run(
        self,
        shards: Shards,
        losses: Losses,
        settings: Tensor,
        ranks: Ranks,
        presumed: Mapping[int, Groups] | None,
    ) -> None:
        """Take the step on the device of `settings`. Given `presumed`, check those replicas first."""
        device = settings.device
        recording = capturing(device)
        if recording and self._sums.device != device:
            raise RuntimeError(UNPREPARED)
        tracker, rule = self._tracker.on(device), self._tracker.rule
        sums = self._sums = self._sums.to(device)
        scalars = scalar_stage(self._backend, device, rule, self._direction.normalised)

        partials = self.plan.reduce(shards, settings, tracker, exact=rule.exact)
        scalars(partials, losses, sums, settings, tracker, ranks.size == 1)
        if ranks.size > 1:
            checking = presumed is not None and not recording
            if checking:
                plan = Plan(self._backend, self._direction)
                replicas.contribute(shards, presumed or {}, plan, sums, settings, tracker)
            ranks.add_up(sums)
            if checking:
                self.replicas_verified = replicas.verify(sums, ranks)
                sums[FIRST_REPLICA:] = 0
            scalars(None, losses, sums, settings, tracker, True)
        self.plan.update(shards, settings, tracker)

        if recording:
            # The graph goes on using these buffers, and fills some of them only when it is replayed.
            self._captured += self.plan, self.settings, losses, tracker, sums
            self._new_buffers()
        else:
            self._health.after_step(tracker, settings)
