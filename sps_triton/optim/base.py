"""How a loop hands its losses to the engine, and the checks that they explain the gradient."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .. import sharding
from ..engine.engine import Engine
from ..engine.window import Scalar
from ..sharding import Ranks


class PolyakOptimizer(Engine):
    """Chooses each step's size from the loss, a target for it and the gradient's norm.

    Args:
        lr: multiplies the step, for each group, so that a scheduler gives it a shape. Leave it at 1.
        target: the loss within reach on a batch: a number, a `Teacher` or a `Column`.
        safeguard: keep the step within bounds that are set in weight space. False is the published rule.
        fresh: whether the weights are untrained. By default that is read from the weights themselves.
        warmup_steps: the length of a linear ramp on the step, in place of the rule's own.
        max_step: a cap on the step size before `lr`.
        weight_decay: decoupled, for each group, on AdamW's scale.
        state_dtype: by default bfloat16 for bfloat16 weights, and otherwise at least float32. Or int8.
        backend: "triton", "numba", "torch", or "auto" for the fastest on each tensor's device.
        process_group: the ranks that train this model together: by default all, and "local" for none.
    """

    live: ClassVar[WeakKeyDictionary["PolyakOptimizer", None]] = WeakKeyDictionary()
    """All that exist, oldest first: torch's backward and clipping name tensors, and no optimizer."""

    def _start(self) -> None:
        super()._start()
        self.host_step: Callable[[], None] | None = None
        """Set by the adapter of a host that keeps the gradients itself: `step` then calls this alone."""
        self.stands_for: Sequence[Tensor] = ()
        """The model's parameters, where a host has put master copies into the groups."""
        self.last_trained: Sequence[Tensor] = ()
        if hasattr(self, "param_groups"):  # a copy
            self.live[self] = None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self.live[self], self.last_trained = None, ()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients, and the losses that belong to them."""
        self.window.clear()
        super().zero_grad(set_to_none)

    def backward(
        self,
        loss: Tensor,
        target: Scalar | None = None,
        *,
        scaler: "torch.amp.GradScaler | None" = None,
        **kwargs: Any,
    ) -> None:
        """Backpropagate `loss`, and add it and its target to those of the coming step.

        To accumulate over n micro-batches, divide both by n. With a `scaler`, pass the unscaled loss.
        Other keywords go to `Tensor.backward`.
        """
        scaled = scaler is not None and scaler.is_enabled()
        if not (isinstance(loss, Tensor) and loss.requires_grad):
            raise ValueError("opt.backward() needs the loss as a tensor that requires grad.")
        (loss if scaler is None else scaler.scale(loss)).backward(**kwargs)
        if self.window.scaled not in (None, scaled):
            raise RuntimeError("Pass scaler= to every opt.backward() of a step, or to none.")
        self.window.add(loss, target)
        self.window.scaled = scaled

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        loss: Scalar | None = None,
        target: Scalar | None = None,
    ) -> Any:
        """Update the weights, and return the loss that was given or that the closure returned.

        Args:
            closure: computes the loss, backpropagates it and returns it.
            loss: the loss of this step's one backward. Leave it out after `opt.backward`.
            target: this batch's own target, in place of the constructor's.
        """
        if closure is not None and not callable(closure):
            raise TypeError("The first argument of step() is a closure: pass the loss as step(loss=loss).")
        if closure is not None and loss is not None:
            raise TypeError("step() takes a closure or a loss, not both.")
        given = loss
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
            given = None if self.window else loss
        if self.host_step is None:
            self._step(given, target, may_skip=closure is not None)
        else:
            self.host_step()
        return loss

    @torch._disable_dynamo
    @torch.no_grad()
    def _step(self, loss: Scalar | None, target: Scalar | None, may_skip: bool) -> None:
        window, ranks = self.window, Ranks.of(self.process_group)
        if loss is None and target is not None:
            raise TypeError("step(target=) goes with step(loss=). Otherwise pass it to opt.backward().")
        trained, shards = self._gather(ranks)
        if loss is None and not window and not any(group["lr"] for group in self.param_groups):
            return  # distributed checkpointing makes the state with such a step
        if loss is not None:
            window.add_only(loss, target)
        try:
            # A closure that computes nothing is how Lightning passes over a batch.
            if trained or not may_skip:
                window.check()
            presumed = None
            if ranks.size > 1 and not (self.stepper.replicas_verified or self.sole_holder):
                replicas = [i for i, p in enumerate(trained) if sharding.presumed_replica(p, ranks)]
                presumed = {i: sharding.mesh_groups(trained[i]) for i in replicas}
            grad_scale = 1.0 if window.grad_scale is None else window.grad_scale
            self.take_step(
                shards, ranks, grad_scale=grad_scale, nan_skips=loss is not None, presumed=presumed
            )
        finally:
            if loss is not None:
                window.forget_losses()
        self.last_trained = trained
