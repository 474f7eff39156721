"""The loss scale of an engine.

DeepSpeed's wrappers disagree on it: one divides by a scale that it never applied, another by the next step's.
So the adapter puts the scale on the gradient itself, and the kernels take the same one off.
"""

from typing import Any

import torch
from torch import Tensor

from ...engine.window import Scalar
from .host import nothing


class LossScale:
    def __init__(self, engine: Any) -> None:
        self._wrapper = engine.optimizer
        # fp16 torch_autocast has a GradScaler, which ZeRO would update after each parameter group.
        self._scaler = getattr(self._wrapper, "torch_autocast_gradscaler", None) or getattr(
            engine, "torch_autocast_z0_gradscaler", None
        )
        if self._scaler is not None:
            self._one = torch.ones((), device=engine.device)
            self._probe = torch.zeros((), device=engine.device)
            self._probed = torch.optim.SGD([self._probe])
            self._scaler.step = lambda optimizer: optimizer.step()
            self._update, self._scaler.update = self._scaler.update, nothing

    @property
    def value(self) -> Scalar:
        if self._scaler is not None:
            return self._scaler.scale(self._one)
        return getattr(self._wrapper, "loss_scale", 1.0)

    def impose(self, gradient: Tensor) -> Tensor:
        """As a hook on the loss, this replaces whatever factor DeepSpeed has applied."""
        return torch.empty_like(gradient).fill_(self.value)

    def after_step(self, grad_norm: Tensor) -> None:
        """Let a GradScaler adapt to the step of all ranks, whose norm is infinite if it was skipped."""
        if self._scaler is not None:
            self._probe.grad = grad_norm.to(self._probe.device, copy=True)
            self._scaler.unscale_(self._probed)
            self._update()
