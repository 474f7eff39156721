"""Reports a run that has stopped learning, without ever waiting for the device."""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from ..rules.slots import (
    AGE,
    FALL,
    LAST_GRAD_NORM,
    LAST_LOSS,
    LAST_STEP_SIZE,
    LAST_TARGET,
    LOWEST,
    NOW,
    OLD,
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
# A loss is judged only in these first steps, so that an error never ends a long run.
TRIAL = 100
SCATTER_PATIENCE = 40
# A loss over its gradient's norm is a distance between weights. No training run starts this near its goal.
SHORTEST_DISTANCE = 1e-4


def _is_surrogate(tracker: list[float]) -> bool:
    """Whether the loss has been zero so far, or noise around zero."""
    rise = tracker[RISE]  # about 0.4 of the noise's standard deviation
    centred = max(abs(tracker[OLD]), abs(tracker[NOW]) / 2) < rise and tracker[PEAK_LOSS] < 15 * rise
    level = rise / 2 < tracker[FALL] < 2 * rise
    scattered = (
        centred
        and level
        and tracker[LAST_TARGET] == 0 > tracker[LOWEST]
        and tracker[STEP] >= SCATTER_PATIENCE
    )
    return scattered or tracker[PEAK_LOSS] < SHORTEST_DISTANCE * tracker[LAST_GRAD_NORM]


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
    if tracker[AGE] >= LONG_RUN and tracker[FALL] == tracker[RISE] == 0 and tracker[LAST_STEP_SIZE] > 0:
        yield (
            FALL,
            f"has seen the same loss, {tracker[LAST_LOSS]:.4g}, in {tracker[AGE]:.0f} steps, and takes "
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
        self._suspected_at = TRIAL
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
        self._refuse_surrogate(values)
        for kind, message in _troubles(values):
            if self._calls - self._reported.get(kind, -REMINDER) >= REMINDER:
                self._reported[kind] = self._calls
                warnings.warn(f"{self._owner} {message}", RuntimeWarning, stacklevel=1)

    def _refuse_surrogate(self, tracker: list[float]) -> None:
        """It takes two looks in a row, since one wild gradient would pass for a loss of zero."""
        step = int(tracker[STEP])
        if step >= TRIAL or not _is_surrogate(tracker):
            self._suspected_at = TRIAL
        elif step > self._suspected_at:
            raise RuntimeError(
                f"{self._owner} cannot choose a step size: the loss has stayed within "
                f"{tracker[PEAK_LOSS]:.1g} of zero for {step} steps, and has not fallen. A policy-gradient "
                "surrogate such as GRPO's does this. Keep its gradient and give it a value that falls as the "
                "model improves: loss = loss - loss.detach() + (best_reward - reward.mean()). If this loss "
                "does fall, below zero, pass a target that it cannot reach."
            )
        else:
            self._suspected_at = step
