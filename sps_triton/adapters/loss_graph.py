"""Follows a loss from the forward that made it to the backward that is given it.

In between, hosts and scripts divide it by an accumulation count, multiply it by a number of ranks and add
auxiliary terms. The graph records all that, so a target is scaled by the operations that scaled its loss.
"""

import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

Value: TypeAlias = Callable[[], Tensor]
_Path: TypeAlias = tuple[tuple[Any, int], ...]

_LINEAR = re.compile(r"(Add|Sub|Neg|Mul|Div|Mean|Sum|Stack|ToCopy|Clone|Alias|View|Squeeze)Backward\d")
# Bounds a walk that has strayed into a network's residual stream.
_DEPTH = 64


def mark(loss: Tensor, key: Hashable, value: Value) -> None:
    """Say what `loss` would be for a teacher. The mark lives in the graph, and is read only if used."""
    node: Any = loss.grad_fn
    node.metadata[key, loss.output_nr] = value


def is_marked(loss: Tensor, key: Hashable) -> bool:
    """Whether some term of `loss` has a mark."""
    return any(_terms(loss.grad_fn, loss.output_nr, key, ()))


@torch.no_grad()
def marked_value(loss: Tensor, key: Hashable) -> Tensor | None:
    """`loss` with each marked term replaced by its value and the others left out, if any is marked."""
    total = None
    for value, path in _terms(loss.grad_fn, loss.output_nr, key, ()):
        term = value().to(loss.device)
        if path:
            factor = torch.ones_like(loss)
            for node, place in path:
                factors: Any = node(factor)
                factor = factors[place] if isinstance(factors, tuple) else factors
            term = term * factor.sum().to(loss.device)
        total = term if total is None else total + term
    return total


def _terms(node: Any, output: int, key: Hashable, path: _Path) -> Iterator[tuple[Value, _Path]]:
    if node is None or len(path) > _DEPTH:
        return
    if (key, output) in node.metadata:
        yield node.metadata[key, output], path
        return
    if not (match := _LINEAR.fullmatch(node.name())):
        return
    inputs = [(place, *edge) for place, edge in enumerate(node.next_functions) if edge[0] is not None]
    if (match[1] == "Mul" and len(inputs) > 1) or (match[1] == "Div" and inputs[-1][0] > 0):
        return
    for place, source, source_output in inputs:
        yield from _terms(source, source_output, key, (*path, (node, place)))
