"""The loss scale of an engine.

DeepSpeed's wrappers disagree on it: one divides by a scale that it never applied, another by the next step's.
So the adapter puts the scale on the gradient itself, and the kernels take the same one off.
"""

import torch
from torch import Tensor

from .host import Engine


class LossScale:
    def __init__(self, engine: Engine) -> None:
        self._wrapper = wrapper = engine.optimizer
        # fp16 torch_autocast has a GradScaler, which ZeRO would update after each group. We take it over.
        own = vars(wrapper)
        self.scaler = own.get("torch_autocast_gradscaler") or engine.torch_autocast_z0_gradscaler
        if self.scaler is not None:
            own["torch_autocast_gradscaler"] = engine.torch_autocast_z0_gradscaler = None
            self._one = torch.ones((), device=engine.device)
            self._probe = torch.optim.SGD([self._one])

    @property
    def value(self) -> float | Tensor:
        if self.scaler is not None:
            return self.scaler.scale(self._one)
        return getattr(self._wrapper, "loss_scale", 1.0)

    def impose(self, gradient: Tensor) -> Tensor:
        """As a hook on the loss, this replaces whatever factor DeepSpeed has applied."""
        return torch.empty_like(gradient).fill_(self.value)

    def after_step(self, grad_norm: Tensor) -> None:
        """Let a GradScaler adapt to the step of all ranks, whose norm is infinite if it was skipped."""
        if self.scaler is not None:
            self._one.grad = grad_norm.to(self._one.device, copy=True)
            self.scaler.unscale_(self._probe)
            self.scaler.update()
