"""The three stages of a step: reduce, one all-reduce and the step size, update."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..backends.choice import Backend, scalar_stage
from ..backends.interface import Losses, Shards
from ..backends.plan import Plan
from ..kernels.table import capturing, keep_for_graph
from ..rules.slots import SUMS_WIDTH
from ..sharding import Ranks
from . import replicas
from .health import Health
from .settings import Settings
from .tracker import Tracker


class Stepper:
    """Owns what lives on the device between steps, apart from the state of each parameter."""

    def __init__(self, owner: str, backend: Backend) -> None:
        self.tracker = Tracker(owner)
        self.settings = Settings()
        self.replicas_verified = False
        self._backend = backend
        self._plan = Plan(backend)
        self._health = Health(owner)
        self._sums = torch.zeros(SUMS_WIDTH, dtype=torch.float64, device="cpu")

    def run(
        self,
        shards: Shards,
        losses: Losses,
        settings: Tensor,
        ranks: Ranks,
        presumed: Mapping[int, Any] | None,
    ) -> None:
        """Take the step on the device of `settings`. Given `presumed`, check those replicas first."""
        device = settings.device
        recording = capturing(device)
        if recording and self._sums.device != device:
            raise RuntimeError("Take one ordinary step before you capture the optimizer in a CUDA graph.")
        tracker = self.tracker.on(device)
        sums = self._sums = self._sums.to(device)
        scalars = scalar_stage(self._backend, device)

        partials = self._plan.reduce(shards, settings, tracker, inner=not self.settings.safeguard)
        scalars.collect(partials, losses, sums, settings, tracker, decide=ranks.size == 1)
        if ranks.size > 1:
            checking = presumed is not None and not recording
            if checking:
                replicas.contribute(shards, presumed or {}, self._backend, sums, settings, tracker)
            ranks.add_up(sums)
            if checking:
                self.replicas_verified = replicas.verify(sums, ranks)
                sums[replicas.SLOTS] = 0
            scalars.decide(sums, settings, tracker)
        self._plan.update(shards, settings, tracker)

        if recording:
            # The graph goes on using these buffers, and fills some of them only when it is replayed.
            keep_for_graph(self._plan, self.settings, tracker, sums)
            self._plan, self.settings = Plan(self._backend), Settings()
        else:
            self._health.after_step(tracker)
