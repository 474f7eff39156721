"""What a GradScaler has done to the gradients."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import wrapt
from torch import Tensor

from .window import Scalar, Window

_scaled_losses: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


@cache
def watch_scalers() -> None:
    """A scaled loss looks like any other, and would multiply the step by the scale."""

    def remember(scale: Callable[..., Any], scaler: Any, args: Any, kwargs: Any) -> Any:
        scaled = scale(*args, **kwargs)
        if isinstance(scaled, Tensor) and scaler.is_enabled():
            _scaled_losses[id(scaled)] = scaled
        return scaled

    wrapt.wrap_function_wrapper(torch.amp.GradScaler, "scale", remember)


def refuse_scaled(loss: Scalar) -> None:
    if id(loss) in _scaled_losses:
        raise RuntimeError(
            "This loss came from scaler.scale(), and the step size needs the unscaled loss: pass that to "
            "scaler.step(opt, loss=loss) or to opt.backward(loss, scaler=scaler)."
        )


def gradient_scale(optimizer: torch.optim.Optimizer, window: Window) -> Scalar:
    """The factor that is left in the gradients, or NaN if the scaler saw an overflow."""
    found_inf = getattr(optimizer, "found_inf", None)
    if window.scaled not in (None, found_inf is not None):
        raise RuntimeError(
            "With a GradScaler, call opt.backward(loss, scaler=scaler) with the unscaled loss, and then "
            "scaler.step(opt). One without the other gives a wrong step size."
        )
    scale = getattr(optimizer, "grad_scale", None)
    scale = 1.0 if scale is None else scale
    return torch.where(found_inf > 0, torch.nan, scale) if isinstance(found_inf, Tensor) else scale


def forget_scale(optimizer: torch.optim.Optimizer) -> None:
    """GradScaler removes its attributes only after a step that returns, and multiplies into one left over."""
    for name in ("grad_scale", "found_inf"):
        vars(optimizer).pop(name, None)
