"""Which of an accelerator's several optimizers a loss gives gradients to."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from ...optim import PolyakOptimizer

_KEY = "sps_triton.module"


def trains(optimizer: PolyakOptimizer, module: Module) -> bool:
    return not set(optimizer.parameters()).isdisjoint(module.parameters())


def watch(module: Module) -> None:
    """Let the outputs of `module` say where they came from."""
    if _stamp not in module._forward_hooks.values():
        module.register_forward_hook(_stamp)


@torch._disable_dynamo
def _stamp(module: Module, args: Any, output: Any) -> None:
    for tensor in tree_leaves(output):
        if node := getattr(tensor, "grad_fn", None):
            node.metadata[_KEY] = weakref.ref(module)


def reached(optimizers: list[PolyakOptimizer], loss: Tensor) -> list[PolyakOptimizer]:
    leaves, modules = set(), set()
    for node in _nodes(loss):
        leaves.add(getattr(node, "variable", None))
        if _KEY in node.metadata:
            modules.add(node.metadata[_KEY]())
    # FSDP computes with gathered copies, and reentrant checkpointing hides its blocks' parameters.
    for module in modules - {None}:
        if leaves.isdisjoint(module.parameters()):
            leaves.update(parameter for parameter in module.parameters() if parameter.requires_grad)
    return [optimizer for optimizer in optimizers if not leaves.isdisjoint(optimizer.parameters())]


def _nodes(loss: Tensor) -> Iterator[Any]:
    seen: set[Any] = {None}
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
            yield node
