"""Counts the backward passes that made the present gradients, by watching a few parameters."""

import sys
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from ..kernels.table import capturing

_CUSTOM_BACKWARD = torch.autograd.function.BackwardCFunction.apply.__code__


def _reentrant() -> bool:
    """Whether this backward runs inside another, as it does once for each checkpointed block."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _CUSTOM_BACKWARD:
        frame = frame.f_back
    return frame is not None


class _Sentinel:
    """How often one parameter's gradient was added to since it was last empty."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = weakref.ref(parameter)
        self.count = 0
        self.reentrant = False
        self._version = 0
        self._handles = [
            parameter.register_hook(unserializable_hook(lambda _: self._before())),
            parameter.register_post_accumulate_grad_hook(self._after),
        ]

    def gradient(self) -> Tensor | None:
        parameter = self.parameter()
        return None if parameter is None else parameter.grad

    def emptied(self) -> bool:
        """Whether the gradient that was counted has been dropped or zeroed."""
        gradient = self.gradient()
        # Only a gradient that was written to between passes is read, since reading waits for the device.
        return gradient is None or not (
            gradient._version == self._version or capturing(gradient.device) or gradient.any()
        )

    def _before(self) -> None:
        if self.count and self.emptied():
            self.count = 0

    def _after(self, parameter: Any) -> None:
        self.count += 1
        self.reentrant = _reentrant()
        self._note_version()
        if torch._C._current_graph_task_id() != -1:
            # DDP writes the averaged gradient in a callback of its own, so this one has to come last.
            at_the_end = torch.autograd.Variable._execution_engine.queue_callback
            at_the_end(lambda: at_the_end(self._note_version))

    def _note_version(self) -> None:
        self._version = getattr(self.gradient(), "_version", 0)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()


def _remove(sentinels: list[_Sentinel]) -> None:
    while sentinels:
        sentinels.pop().remove()


class BackwardCounter:
    """A lower bound on the passes: gradients that were assigned by hand count as none."""

    def __init__(self) -> None:
        self._sentinels: list[_Sentinel] = []
        self._stopped = False
        weakref.finalize(self, _remove, self._sentinels)

    def stop(self) -> None:
        """For a host that moves gradients about, and that sees every backward itself."""
        self._stopped = True
        _remove(self._sentinels)

    def watch(self, parameters: Sequence[Tensor]) -> None:
        """Watch the first, the middle and the last of `parameters` from now on."""
        if self._stopped or not parameters:
            return
        places = sorted({0, len(parameters) // 2, len(parameters) - 1})
        chosen = [parameters[i] for i in places if parameters[i].requires_grad and parameters[i].is_leaf]
        if list(map(id, chosen)) != [id(sentinel.parameter()) for sentinel in self._sentinels]:
            _remove(self._sentinels)
            self._sentinels.extend(map(_Sentinel, chosen))

    def reset(self) -> None:
        for sentinel in self._sentinels:
            sentinel.count = 0

    def discarded(self) -> bool:
        """Whether all gradients that were counted are gone, as after `model.zero_grad()`."""
        counted = [sentinel for sentinel in self._sentinels if sentinel.count]
        return bool(counted) and all(sentinel.emptied() for sentinel in counted)

    def passes(self) -> int:
        seen = [
            sentinel for sentinel in self._sentinels if sentinel.count and sentinel.gradient() is not None
        ]
        outermost = [sentinel.count for sentinel in seen if not sentinel.reentrant]
        # A weight that several checkpointed blocks share is added to by each of them.
        return max(outermost) if outermost else min((sentinel.count for sentinel in seen), default=0)
