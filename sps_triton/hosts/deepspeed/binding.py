"""Joins one Polyak optimizer to one engine: the losses of its backward passes, and its step."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...optim import PolyakOptimizer
from ...targets import students
from ..registry import Original, shadowed
from . import checkpoints, config, copies
from .host import HOST, Engine, nothing
from .layouts import Flat, layout_of
from .scaling import LossScale
from .sequences import Sequences
from .topology import Topology
from .values import bf16_has
from .watch import Watch

STEP = HOST.replaces("ZeRO's wrappers", "step", why="Our step needs the whole gradient at once.")
ZERO_GRAD = HOST.replaces("ZeRO's wrappers", "zero_grad", why="Losses go with their gradient.")


class Binding:
    def __init__(self, engine: Engine, optimizer: PolyakOptimizer, topology: Topology) -> None:
        wrapper = engine.optimizer
        self.optimizer = optimizer
        self.layout = layout = layout_of(wrapper, optimizer, topology)
        self.scale = LossScale(engine)
        self.sequences = Sequences(engine, optimizer, topology) if engine.sequence_parallel_size > 1 else None
        layout.adapt(engine)
        self._engine = engine
        self._topology = topology
        self._watch = Watch(topology.groups)
        self._verified = False
        # Only a loss scale, or a config that asks, is worth a wait for the device to learn of a skip.
        asked = bf16_has(engine._config._param_dict, "check_grad_overflow")
        self._reports_skips = engine.fp16_enabled() or asked
        if isinstance(layout, Flat):
            checkpoints.adapt(layout)
            compact = bool(optimizer.STATE_KEYS) and optimizer.state_dtype in (torch.bfloat16, torch.int8)
            if compact or any(master.itemsize == 2 for master in layout.masters):
                copies.require_equal_cuts(topology, layout.pieces)
        # Values otherwise wait for the first step, since a checkpoint may yet be loaded over them.
        if topology.stages == 1 and not any(map(topology.is_split, topology.names)):
            copies.require_equal_values(topology)
        if wrapper is optimizer:
            optimizer.host_step = lambda: self._step(nothing)
            return
        STEP.wrap(wrapper, self._step)
        # The optimizer's groups now hold master copies, and the gradients are on the model's parameters.
        optimizer.stands_for = list(topology.groups)
        optimizer.zero_grad = nothing  # type: ignore[method-assign]
        if layout.ZERO_GRAD_DROPS:
            ZERO_GRAD.wrap(wrapper, self._zero_grad)

    def _zero_grad(self, zero_grad: Original[None], set_to_none: bool = True) -> None:
        self.optimizer.window.clear()
        self._watch.bypassed = None
        zero_grad(set_to_none)

    def backward(self, backward: Callable[[Tensor], Tensor], loss: Tensor, divisor: int) -> Tensor:
        """Have the engine backpropagate `loss / divisor`, and add that to the window."""
        if not (isinstance(loss, Tensor) and loss.requires_grad and loss.numel() == 1):
            raise ValueError("engine.backward() needs the loss as one number, in a tensor with a gradient.")
        window, watch = self.optimizer.window, self._watch
        if window and watch.dropped():
            window.clear()
        # At stage 0 nothing but the script moves a gradient, so one that is gone was dropped.
        if not isinstance(self.layout, Flat) and watch.bypassed is not None and watch.bypassed.grad is None:
            watch.bypassed = None
        students.give_target(self.optimizer, loss)
        part = loss.to(torch.promote_types(loss.dtype, torch.float32)) / divisor
        part.register_hook(self.scale.impose)
        with shadowed(watch, in_engine=True):
            result = backward(part)
        self.layout.after_backward()
        window.divide_next_target(divisor)
        window.add(part)
        if not self.layout.ZERO_GRAD_DROPS:
            watch.note_gradient()
        return result

    def _check_window(self) -> None:
        window, watch = self.optimizer.window, self._watch
        bypassed, watch.bypassed = watch.bypassed is not None, None
        # A pipeline runs every backward itself, and only one stage sees the loss.
        if not self._engine.pipeline_parallelism and (bypassed or not window):
            found = "A backward pass went past the engine." if bypassed else "This step has no loss."
            raise RuntimeError(
                f"{found} A Polyak step size is computed from the loss: call engine.backward(loss), not "
                "loss.backward()."
            )
        if window:
            window.check()

    @torch._disable_dynamo
    @torch.no_grad()
    def _step(self, wrapper_step: Original[object], closure: None = None) -> None:
        if closure is not None:
            raise TypeError("DeepSpeed takes no closure: call engine.backward(loss), and then engine.step().")
        optimizer, topology = self.optimizer, self._topology
        self._check_window()
        shards = self.layout.gather()
        if not self._verified:
            config.check_scheduler(self._engine.lr_scheduler, optimizer.name)
            copies.require_equal_values(topology)
            self._verified = True
        share, scale = (
            self.sequences.loss_share() if self.sequences else topology.loss_share,
            self.scale.value,
        )
        optimizer.take_step(shards, topology.ranks, loss_share=share, grad_scale=scale, parts=topology.parts)
        del shards  # so that the gradients are freed before the wrapper gathers the weights

        tracker = optimizer.tracker
        grad_norm = tracker.grad_norm()
        self.scale.after_step(grad_norm)
        self.layout.finish(wrapper_step, overflow=self._reports_skips and bool(tracker.skipped()))
        vars(self.layout.wrapper)["_global_grad_norm"] = grad_norm  # the engine reports this one
