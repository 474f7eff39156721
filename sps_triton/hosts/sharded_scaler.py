"""FSDP1's ShardedGradScaler, whose ranks agree on an overflow only inside `unscale_`."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..optim import PolyakOptimizer
from .fsdp1 import HOST


def install(module: ModuleType) -> None:
    HOST.patch(getattr(module, "ShardedGradScaler", module), "step", _step)


def _step(original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """`step` leaves `unscale_` out for an optimizer that can unscale, and the ranks' scales would part."""
    if isinstance(optimizer, PolyakOptimizer) and scaler.is_enabled():
        HOST.require(scaler, "_per_optimizer_states")
        if scaler._per_optimizer_states[id(optimizer)]["stage"].name == "READY":
            scaler.unscale_(optimizer)
    return original(scaler, optimizer, *args, **kwargs)
