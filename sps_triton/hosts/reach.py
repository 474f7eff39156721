"""Gives a loss to those of a host's optimizers that it gives gradients to."""

import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from ..optim import PolyakOptimizer

_KEY = "sps_triton.module"


def trains(optimizer: PolyakOptimizer, module: Module) -> bool:
    return not set(optimizer.parameters()).isdisjoint(module.parameters())


@torch._disable_dynamo
def stamp(module: Module, args: object, output: object) -> None:
    """A forward hook. A node takes no weak reference, so its metadata is what can last as long as it does."""
    for tensor in tree_leaves(output):
        if node := getattr(tensor, "grad_fn", None):
            node.metadata[_KEY] = weakref.ref(module)


def stamp_all(modules: MutableMapping[Module, object]) -> None:
    """`modules` holds each one's hook, or None."""
    for module, hook in list(modules.items()):
        modules[module] = hook or module.register_forward_hook(stamp)


def hand_over[T](
    backward: Callable[[], T],
    loss: Tensor,
    optimizers: list[PolyakOptimizer],
    reached: list[PolyakOptimizer],
    divisor: int = 1,
) -> T:
    """Run a host's `backward` of `loss / divisor`, and give that to each optimizer that it reaches."""
    before = [optimizer.window.passes[-1:] for optimizer in optimizers]
    result = backward()
    for optimizer, last in zip(optimizers, before, strict=True):
        window = optimizer.window
        # A loss that calls backward itself reaches parameters that are not in its graph.
        if optimizer in reached or (window.passes and not (last and last[0] is window.passes[-1])):
            if divisor > 1:
                window.divide_next_target(divisor)
            window.add(loss if divisor == 1 else loss.detach() / divisor)
    return result


def reached(optimizers: list[PolyakOptimizer], loss: Tensor) -> list[PolyakOptimizer]:
    nodes: set[Any] = _nodes(loss)  # torch's types call `metadata` a method
    leaves = {getattr(node, "variable", None) for node in nodes}
    modules = {node.metadata[_KEY]() for node in nodes if _KEY in node.metadata}
    # FSDP computes with gathered copies, and reentrant checkpointing hides its blocks' parameters.
    for module in modules - {None}:
        if leaves.isdisjoint(module.parameters()):
            leaves.update(parameter for parameter in module.parameters() if parameter.requires_grad)
    return [optimizer for optimizer in optimizers if not leaves.isdisjoint(optimizer.parameters())]


def _nodes(loss: Tensor) -> set[Node]:
    nodes: set[Node] = set()
    waiting = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [source for source, _ in node.next_functions]
    return nodes
