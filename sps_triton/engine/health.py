"""Reports a run that has stopped learning, without ever waiting for the device."""

import warnings
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from ..formulas.records import GROUP_WIDTH, SETTINGS_WIDTH, Run, read_move, read_run
from .options import SMALLEST_LR
from .tracker import Tracker

INTERVAL = 10
# A dynamic loss scale may need some 20 skipped steps to come down at the start.
LONG_RUN = 30
# A warm-up that is still below SMALLEST_LR after this many steps would take 100,000.
LR_PATIENCE = 1000
REMINDER = 1000


def _troubles(tracker: list[float], rates: list[float], earlier: Run | None) -> Iterator[tuple[str, str]]:
    """Each has a name and a message. `earlier` is the run at the last look."""
    run, skip_run = read_run(tracker), read_move(tracker).skip_run
    if skip_run >= LONG_RUN:
        yield (
            "skips",
            f"skipped the last {skip_run:.0f} steps, because the loss, the target or the gradient "
            "was not finite. The weights are as they were before: check the data, and the loss scale.",
        )
    if run.zero_run >= LONG_RUN:
        yield (
            "zeros",
            f"took {run.zero_run:.0f} steps of size zero in a row, at loss {run.loss:.4g} and "
            f"target {run.target:.4g}. Unless the model has converged, the target is too high, "
            "lr is zero, or no gradient reaches the optimizer's parameters.",
        )
    peaked = earlier is not None and earlier.step < run.step and earlier.peak_lr == run.peak_lr
    if 0 < run.peak_lr < SMALLEST_LR and (peaked or run.step >= LR_PATIENCE):
        yield (
            "peak",
            f"has an lr that peaks at {run.peak_lr:g}, which looks like an Adam learning rate. lr only "
            "multiplies the step size that it chooses: let the schedule peak at 1.0.",
        )
    for low, high in pairwise(sorted(filter(None, rates))):
        if low < SMALLEST_LR * high:
            yield (
                "groups",
                f"has a group with lr={low:g} beside one with lr={high:g}, so the first hardly trains. "
                "lr only multiplies the step size: replace an Adam learning rate by its ratio to the others.",
            )


class Health:
    """Looks at a copy of the scalars now and then, and warns of a trouble once in `REMINDER` steps."""

    def __init__(self, owner: str, tracker: Tracker) -> None:
        self._owner, self._tracker = owner, tracker
        self._concerned_since = 0
        self._calls = 0
        self._earlier: Run | None = None
        self._reported: dict[str, int] = {}
        self._in_flight: tuple[Tensor, Tensor, torch.cuda.Event] | None = None

    def after_step(self, tracker: Tensor, settings: Tensor) -> None:
        if self._in_flight is not None and self._in_flight[2].query():
            copies, self._in_flight = self._in_flight[:2], None
            self._report(*copies)
        self._calls += 1
        if self._calls % INTERVAL:
            return
        if tracker.is_cpu:
            self._report(tracker, settings)
        elif self._in_flight is None:
            copies = tracker.to("cpu", non_blocking=True), settings.to("cpu", non_blocking=True)
            self._in_flight = *copies, torch.cuda.current_stream(tracker.device).record_event()

    def _report(self, tracker: Tensor, settings: Tensor) -> None:
        values = tracker.tolist()
        earlier, self._earlier = self._earlier, read_run(values)
        troubles = dict(_troubles(values, settings.tolist()[SETTINGS_WIDTH::GROUP_WIDTH], earlier))
        state = self._tracker.values(tracker)
        if not (concern := self._tracker.rule.concern(self._tracker.bound(state), state)):
            self._concerned_since = self._calls
        elif self._calls - self._concerned_since >= LONG_RUN:
            troubles["rule"] = concern
        for kind, message in troubles.items():
            if self._calls - self._reported.get(kind, -REMINDER) >= REMINDER:
                self._reported[kind] = self._calls
                warnings.warn(f"{self._owner} {message}", RuntimeWarning, stacklevel=1)
