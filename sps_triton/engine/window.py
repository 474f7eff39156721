"""The losses and targets of the backward passes since the last step."""

import math
import weakref
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..backends.interface import Losses
from ..sharding import is_dtensor
from .marks import Marks

type Scalar = float | Tensor

UNSCALED = "unscaled_loss"
"""The attribute of a loss that a GradScaler has scaled."""

_ACCUMULATE = "To accumulate, call opt.backward(loss / n) for each micro-batch, and then opt.step()."
_ROUNDING = 0.02  # of a sum of losses in bfloat16


def _scalar(name: str, value: Any, *, copy: bool) -> Scalar:
    """`value` without its graph. A copy is safe from what the caller does to it later, such as `+=`."""
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_complex():
            raise ValueError(
                f"The {name} is a {value.dtype} tensor of shape {tuple(value.shape)}: pass one real "
                "number, such as the mean over the batch."
            )
        scalar: Any = value.detach()
        scalar = scalar.full_tensor() if is_dtensor(scalar) else scalar
        return scalar.clone() if copy else scalar
    if isinstance(value, Real) and not isinstance(value, bool):
        return float(value)
    raise TypeError(f"The {name} is a {type(value).__name__}: pass a number or a tensor with one element.")


def _vector(values: list[Scalar], device: torch.device) -> Tensor:
    parts = [
        value.to(device).view(1)
        if isinstance(value, Tensor)
        else torch.full((1,), value, dtype=torch.float64, device=device)
        for value in values or [0.0]
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class Window:
    """This rank's losses add up to the loss whose gradient it computed.

    A host's adapter calls `add` after each backward.
    """

    def __init__(self) -> None:
        self.marks = Marks()
        self.passes: list[Scalar] = []
        """The loss of each backward pass that was seen to add to the gradients, or NaN if it is not known."""
        self.grad_scale: Scalar | None = None
        """Inside a GradScaler's `step`, the factor that is left in the gradients. NaN is an overflow."""
        self.scaled: bool | None = None
        """Whether `opt.backward` had a GradScaler; None if it was not called."""
        self._losses: list[Scalar] = []
        self._targets: list[Scalar] = []
        self._next_target: Scalar | None = None
        self._last_loss: tuple[weakref.ref[Tensor], int] | None = None

    def __len__(self) -> int:
        return len(self._losses)

    @property
    def has_targets(self) -> bool:
        return bool(self._targets)

    @property
    def has_next_target(self) -> bool:
        return self._next_target is not None

    def take_next_target(self) -> Scalar | None:
        target, self._next_target = self._next_target, None
        return target

    def set_next_target(self, value: Scalar) -> None:
        self._next_target = _scalar("target", value, copy=True)

    def divide_next_target(self, divisor: int) -> None:
        """For a host that divides the loss which it is given: a waiting target is in that loss's units."""
        if isinstance(target := self._next_target, Tensor):
            target = target.to(torch.promote_types(target.dtype, torch.float32))
        self._next_target = None if target is None else target / divisor

    def add(self, loss: Scalar, target: Scalar | None = None) -> None:
        """Record a loss that was backpropagated, without any loss scale."""
        self._append(loss, target, copy=True)

    def add_only(self, loss: Scalar, target: Scalar | None) -> None:
        """Record the loss that was given to `step`, which must describe the whole gradient."""
        if self._losses:
            raise RuntimeError(
                "step() was given a loss, but the optimizer already has this step's loss from its "
                "backward: call step() without one."
            )
        fresh = isinstance(loss, Tensor) and loss.grad_fn is not None
        if fresh and self._last_loss and self._last_loss[0]() is loss and self._last_loss[1] == loss._version:
            raise RuntimeError(
                "This loss is stale: an earlier step has used it. Pass the loss of the latest forward. (If "
                "a CUDA graph refills it, pass loss.detach().)"
            )
        self._append(loss, target, copy=False)
        if isinstance(loss, Tensor) and fresh:
            self._last_loss = weakref.ref(loss), loss._version

    def _append(self, loss: Scalar, target: Scalar | None, *, copy: bool) -> None:
        if hasattr(loss, UNSCALED):
            raise RuntimeError(
                "This loss came from scaler.scale(), and the step size needs the unscaled loss: pass that to "
                "scaler.step(opt, loss=loss) or to opt.backward(loss, scaler=scaler)."
            )
        loss = _scalar("loss", loss, copy=copy)
        target = self._next_target if target is None else _scalar("target", target, copy=copy)
        if self._losses and (target is not None) != self.has_targets:
            raise RuntimeError(
                "Some micro-batches of this step have a target of their own and some have none: give one "
                "to every backward of the step, or to none."
            )
        self._next_target = None
        self._losses.append(loss)
        if target is not None:
            self._targets.append(target)

    def check(self) -> None:
        """Refuse to step unless the window explains the gradient."""
        if not self._losses:
            raise RuntimeError(
                "The step has no loss, and a Polyak step size is computed from it: call opt.step(loss=loss) "
                f"after loss.backward(), or pass a closure that returns it. {_ACCUMULATE}"
            )
        if self.has_next_target and not self.has_targets:
            raise RuntimeError("set_target() came after this step's backward: call it before the backward.")
        if self.scaled not in (None, self.grad_scale is not None):
            raise RuntimeError(
                "With a GradScaler, call opt.backward(loss, scaler=scaler) with the unscaled loss, and then "
                "scaler.step(opt). One without the other gives a wrong step size."
            )
        if len(self.passes) > len(self):
            seen, given = (sum(map(float, losses)) for losses in (self.passes, self._losses))
            if math.isfinite(given) and not math.isclose(seen, given, rel_tol=_ROUNDING):
                raise RuntimeError(
                    f"The gradient comes from {len(self.passes)} backward passes, but the optimizer saw the "
                    f"loss of only {len(self)}, which would shrink the step. {_ACCUMULATE} Under a host, "
                    "use its backward."
                )

    def losses(self, device: torch.device) -> Losses:
        values = _vector(self._losses, device)
        return Losses(values, _vector(self._targets, device) if self._targets else values, len(self))

    def forget_losses(self) -> None:
        """Undo `add_only`, so that a step that was refused can be tried again."""
        if self._losses:
            self._last_loss = None
        self._losses.clear()
        self._targets.clear()

    def clear(self) -> None:
        """Start the next window. A target that waits for its backward stays."""
        self._losses.clear()
        self._targets.clear()
        self.scaled = None
        self.passes.clear()
        self.marks.closed = self.marks.count
