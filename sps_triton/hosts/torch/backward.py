"""Tells each window which backward passes made its gradients, and when those were thrown away.

It compares a few gradients before and after a pass. Hooks on the parameters would be lost in
`swap_tensors`, be traced by compiled autograd, and fire for each pass that runs inside another.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ...engine.window import UNSCALED
from ...kernels.table import capturing
from ...optim import PolyakOptimizer
from ...sharding import local
from ..registry import Host, Original
from . import clipping

HOST = Host("torch")
INSIDES = HOST.uses("torch._C", "_is_fwd_grad_enabled", why="A pass in a custom forward is part of another.")
TENSOR = HOST.uses("Tensor", "_version", why="It shows without a wait that a tensor was written to.")
HOST.uses("torch", "_disable_dynamo", why="The public one loads the compiler.", otherwise="Importing fails.")
HOST.uses(
    "torch._C._dynamo.guards", "TensorGuards", why="It checks tensors fast.", otherwise="Steps are slow."
)


def _version(gradient: Tensor | None) -> int:
    return -1 if gradient is None else gradient._version + local(gradient)._version


def _emptied(gradient: Tensor | None, version: int) -> bool:
    # Reading a gradient waits for the device, so only one that was written to between passes is read.
    return gradient is None or not (
        _version(gradient) == version or capturing(gradient.device) or local(gradient).any()
    )


class _Watch:
    def __init__(self, optimizer: PolyakOptimizer) -> None:
        INSIDES.require(torch._C)
        TENSOR.require(Tensor)
        clipping.require(optimizer)
        self.running = False
        self._versions: dict[Tensor, int] = {}  # of the gradients that this window's passes wrote
        self._loss: Tensor | None = None  # of the latest pass that had one
        self._counted = False

    @contextmanager
    def around(self, optimizer: PolyakOptimizer, loss: Tensor | None, in_parts: bool) -> Iterator[None]:
        """A pass continues the latest loss if it starts at an activation, or takes that to other `inputs`."""
        window, trained = optimizer.window, optimizer.last_trained
        if window.passes and all(_emptied(p.grad, version) for p, version in self._versions.items()):
            window.clear()
        if self._versions and not window.passes:
            self._versions, self._loss = {}, None
        if self._loss is None or not (loss is None or (in_parts and loss.is_set_to(self._loss))):
            self._loss, self._counted = loss, False
        few = [trained[0], trained[len(trained) // 2], trained[-1]] if trained else []
        watched = [p for p in few if p.requires_grad] or optimizer.parameters()
        before = [(p, p.grad, _version(p.grad)) for p in watched]
        self.running = True
        try:
            yield
        finally:
            self.running = False
            after = {
                p: now for p, old, then in before if (now := _version(p.grad)) != then or p.grad is not old
            }
            if after and torch._C._is_fwd_grad_enabled():
                self._versions.update(after)
                if not self._counted:
                    window.passes.append(math.nan if self._loss is None else self._loss)
                self._counted = True


@HOST.patch(
    "torch.autograd:backward",
    why="A step is refused if its loss is not that of all its backward passes.",
    otherwise="Such a step is taken, and `model.zero_grad()` does not drop the losses given so far.",
)
def _backward(original: Original[None], *args: object, **kwargs: object) -> None:
    return _watched(original, *args, **kwargs) if PolyakOptimizer.live else original(*args, **kwargs)


@torch._disable_dynamo
def _watched(run: Original[None], tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
    roots, loss = tensors if isinstance(tensors, list | tuple) else [tensors], None
    if scalars := [root for root in roots if isinstance(root, Tensor) and root.numel() == 1]:
        first, *others = (local(getattr(root, UNSCALED, root).detach()) for root in scalars)
        loss = first * math.nan if others or grad_tensors is not None else first  # NaN: not known
    with ExitStack() as stack:
        for optimizer in [optimizer for optimizer in PolyakOptimizer.live if optimizer.host_step is None]:
            own = vars(optimizer)
            watch = own.get("_polyak_watch") or own.setdefault("_polyak_watch", _Watch(optimizer))
            if not watch.running:
                stack.enter_context(watch.around(optimizer, loss, kwargs.get("inputs") is not None))
        run(tensors, grad_tensors, *args, **kwargs)
