"""Reports a run that has stopped learning, without ever waiting for the device."""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from ..rules.step_size import (
    FALL,
    LAST_GRAD_NORM,
    LAST_LOSS,
    LAST_STEP_SIZE,
    LAST_TARGET,
    PEAK_LOSS,
    PEAK_LR,
    RISE,
    SKIP_RUN,
    STEP,
    ZERO_RUN,
)
from .options import SMALLEST_LR

INTERVAL = 10
# A dynamic loss scale may need some 20 skipped steps to come down at the start.
LONG_RUN = 30
LR_PATIENCE = 100
REMINDER = 1000
ZERO_LOSS_PATIENCE = 20
# A loss over its gradient's norm is a distance between weights. No training run starts this near its goal.
SHORTEST_DISTANCE = 1e-4


def _refuse_zero_loss(owner: str, tracker: list[float]) -> None:
    near_zero = tracker[PEAK_LOSS] < SHORTEST_DISTANCE * tracker[LAST_GRAD_NORM]
    if near_zero and tracker[STEP] >= ZERO_LOSS_PATIENCE:
        raise RuntimeError(
            f"{owner} cannot choose a step size: the loss has stayed within {tracker[PEAK_LOSS]:.1g} of zero "
            f"for {tracker[STEP]:.0f} steps, while its gradient has norm {tracker[LAST_GRAD_NORM]:.2g}. A "
            "policy-gradient surrogate such as GRPO's does this. Keep its gradient and give it a value that "
            "falls as the model improves: loss = loss - loss.detach() + (best_reward - reward.mean()). Or "
            "use AdamW."
        )


def _troubles(tracker: list[float]) -> Iterator[tuple[int, str]]:
    if tracker[SKIP_RUN] >= LONG_RUN:
        yield (
            SKIP_RUN,
            f"skipped the last {tracker[SKIP_RUN]:.0f} steps, because the loss, the target or the gradient "
            "was not finite. The weights are as they were before: check the data, and the loss scale.",
        )
    if tracker[ZERO_RUN] >= LONG_RUN:
        yield (
            ZERO_RUN,
            f"took {tracker[ZERO_RUN]:.0f} steps of size zero in a row, at loss {tracker[LAST_LOSS]:.4g} and "
            f"target {tracker[LAST_TARGET]:.4g}. Unless the model has converged, the target is too high, "
            "lr is zero, or no gradient reaches the optimizer's parameters.",
        )
    if tracker[STEP] >= LONG_RUN and tracker[FALL] == tracker[RISE] == 0 and tracker[LAST_STEP_SIZE] > 0:
        yield (
            FALL,
            f"has seen the same loss, {tracker[LAST_LOSS]:.4g}, in all {tracker[STEP]:.0f} steps, and takes "
            "its step size from that loss: pass the one that was backpropagated.",
        )
    if tracker[STEP] >= LR_PATIENCE and tracker[PEAK_LR] < SMALLEST_LR:
        yield (
            PEAK_LR,
            f"has had no lr above {tracker[PEAK_LR]:g} in {tracker[STEP]:.0f} steps. lr only multiplies the "
            "step size that it chooses: let the schedule peak at 1.0.",
        )


class Health:
    """Looks at a copy of the tracker now and then, and warns of a trouble once in `REMINDER` steps."""

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._calls = 0
        self._reported: dict[int, int] = {}
        self._in_flight: tuple[Tensor, torch.cuda.Event] | None = None

    def after_step(self, tracker: Tensor) -> None:
        if self._in_flight is not None and self._in_flight[1].query():
            copy, self._in_flight = self._in_flight[0], None
            self._report(copy)
        self._calls += 1
        if self._calls % INTERVAL:
            return
        if tracker.is_cpu:
            self._report(tracker)
        elif self._in_flight is None:
            copy = tracker.to("cpu", non_blocking=True)
            self._in_flight = copy, torch.cuda.current_stream(tracker.device).record_event()

    def _report(self, tracker: Tensor) -> None:
        values = tracker.tolist()
        _refuse_zero_loss(self._owner, values)
        for kind, message in _troubles(values):
            if self._calls - self._reported.get(kind, -REMINDER) >= REMINDER:
                self._reported[kind] = self._calls
                warnings.warn(f"{self._owner} {message}", RuntimeWarning, stacklevel=1)
