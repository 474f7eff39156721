"""Joins one Polyak optimizer to one engine: the losses of its backward passes, and its step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...optim import PolyakOptimizer
from ...targets import students
from . import copies
from .host import HOST, nothing
from .layouts import Flat, Plain, layout_of
from .scaling import LossScale
from .topology import Topology
from .values import bf16_has
from .watch import Watch

_USE_THE_ENGINE = (
    "A Polyak step size is computed from the loss: call engine.backward(loss), not loss.backward()."
)


class Binding:
    def __init__(self, engine: Any, optimizer: PolyakOptimizer, topology: Topology) -> None:
        wrapper = engine.optimizer
        self.optimizer = optimizer
        self.layout = layout_of(wrapper, optimizer, topology)
        self._topology = topology
        self._scale = LossScale(engine)
        self._watch = Watch(topology.groups)
        self._pipeline = engine.pipeline_parallelism
        self._verified = False
        self._check_copies()
        # Only a loss scale, or a config that asks, is worth a wait for the device to learn of a skip.
        self._reports_skips = engine.fp16_enabled() or bf16_has(
            engine._config._param_dict, "check_grad_overflow"
        )
        if wrapper is optimizer:
            optimizer.host_step = lambda: self._step(nothing)
            return
        HOST.patch(wrapper, "step", self._step)
        # The optimizer's groups now hold master copies, and the gradients are on the model's parameters.
        optimizer.stands_for = list(topology.groups)
        optimizer.zero_grad = nothing  # type: ignore[method-assign]
        if self.layout.ZERO_GRAD_DROPS:
            HOST.patch(wrapper, "zero_grad", self._zero_grad)

    def _check_copies(self) -> None:
        optimizer, layout, topology = self.optimizer, self.layout, self._topology
        if isinstance(layout, Flat):
            compact = bool(optimizer.STATE_KEYS) and optimizer.state_dtype == torch.bfloat16
            if compact or any(master.itemsize == 2 for master in layout.masters):
                copies.require_equal_cuts(topology, layout.pieces)
        # Values otherwise wait for the first step, since a checkpoint may yet be loaded over them.
        if topology.stages == 1 and not any(map(topology.is_split, topology.names)):
            copies.require_equal_values(topology)

    def _zero_grad(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.optimizer.window.clear()
        self._watch.bypassed = None
        zero_grad(*args, **kwargs)

    def backward(self, backward: Callable[[Tensor], Any], loss: Tensor, divisor: int) -> Any:
        """Have the engine backpropagate `loss / divisor`, and add that to the window."""
        window, watch = self.optimizer.window, self._watch
        if window and (watch.dropped() or self.layout.starts_again()):
            window.clear()
        # At stage 0 nothing but the script moves a gradient, so one that is gone was dropped.
        if isinstance(self.layout, Plain) and watch.bypassed is not None and watch.bypassed.grad is None:
            watch.bypassed = None
        students.give_target(self.optimizer, loss)
        part = loss.to(torch.promote_types(loss.dtype, torch.float32)) / divisor
        part.register_hook(self._scale.impose)
        watch.in_engine = True
        try:
            result = backward(part)
        finally:
            watch.in_engine = False
        window.divide_next_target(divisor)
        window.add(part)
        if not self.layout.ZERO_GRAD_DROPS:
            watch.note_gradient()
        return result

    def _check_window(self) -> None:
        window, watch = self.optimizer.window, self._watch
        bypassed, watch.bypassed = watch.bypassed is not None, None
        # A pipeline runs every backward itself, and only one stage sees the loss.
        if not self._pipeline and (bypassed or not window):
            found = "A backward pass went past the engine." if bypassed else "This step has no loss."
            raise RuntimeError(f"{found} {_USE_THE_ENGINE}")
        if window:
            window.check()

    @torch._disable_dynamo
    @torch.no_grad()
    def _step(self, wrapper_step: Callable[[], Any], closure: None = None) -> Any:
        if closure is not None:
            raise TypeError("DeepSpeed takes no closure: call engine.backward(loss), and then engine.step().")
        optimizer, topology = self.optimizer, self._topology
        self._check_window()
        pieces, shards = self.layout.gather()
        shards.group = [piece.group for piece in pieces]
        shards.copies = [piece.copies for piece in pieces]
        shards.seed = [piece.seed for piece in pieces]
        if not self._verified:
            copies.require_equal_values(topology)
            self._verified = True
        optimizer.take_step(
            shards, topology.ranks, loss_share=topology.loss_share, grad_scale=self._scale.value
        )
        del shards  # so that the gradients are freed before the wrapper gathers the weights

        tracker = optimizer.tracker
        grad_norm = tracker.grad_norm()
        self._scale.after_step(grad_norm)
        result = self.layout.finish(wrapper_step, overflow=self._reports_skips and bool(tracker.skipped()))
        self.layout.wrapper._global_grad_norm = grad_norm
        return result
