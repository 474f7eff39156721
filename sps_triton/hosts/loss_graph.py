"""Follows a loss from the forward that made it to the backward that is given it.

In between, hosts and scripts divide it by an accumulation count, multiply it by a number of ranks and add
auxiliary terms. The graph records all that, so a target is scaled by the operations that scaled its loss.
"""

import re
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import torch
from torch import Tensor

Value: TypeAlias = Callable[[], Tensor]
# A node of the graph with the number of one of its outputs, and a node's inputs with their places.
_Output: TypeAlias = tuple[Any, int]
_Inputs: TypeAlias = list[tuple[int, _Output]]

_LINEAR = re.compile(r"(Add|Sub|Neg|Mul|Div|Mean|Sum|Stack|ToCopy|Clone|Alias|View|Squeeze)Backward\d")


def mark(loss: Tensor, key: Hashable, value: Value) -> None:
    """Say what `loss` would be for a teacher. The mark lives in the graph, and is read only if used."""
    node: Any = loss.grad_fn
    node.metadata[key, loss.output_nr] = value


def is_marked(loss: Tensor, key: Hashable) -> bool:
    """Whether some term of `loss` has a mark."""
    return bool(_routes(loss, key))


@torch.no_grad()
def marked_value(loss: Tensor, key: Hashable) -> Tensor | None:
    """`loss` with each marked term replaced by its value and the others left out, if any is marked."""
    terms = []
    factors: dict[_Output, Tensor] = {}
    for (node, output), inputs in reversed(_routes(loss, key).items()):
        factor = factors.pop((node, output), None)
        if not inputs:
            value = node.metadata[key, output]().to(loss.device)
            terms.append(value if factor is None else value * factor.sum().to(loss.device))
            continue
        passed = node(torch.ones_like(loss) if factor is None else factor)
        for place, source in inputs:
            part = passed[place] if isinstance(passed, tuple) else passed
            part = part.sum_to_size(source[0]._input_metadata[source[1]].shape)
            factors[source] = factors[source] + part if source in factors else part
    return sum(terms[1:], terms[0]) if terms else None


def _routes(loss: Tensor, key: Hashable) -> dict[_Output, _Inputs]:
    """The operations between the marked terms and `loss`, each after its inputs. A marked term has none."""
    routes: dict[_Output, _Inputs] = {}
    seen: set[_Output] = set()
    waiting: list[tuple[_Output, _Inputs | None]] = [((loss.grad_fn, loss.output_nr), None)]
    while waiting:
        output, inputs = waiting.pop()
        if inputs is not None:
            if leading := [edge for edge in inputs if edge[1] in routes]:
                routes[output] = leading
        elif output not in seen and (node := output[0]) is not None:
            seen.add(output)
            if (key, output[1]) in node.metadata:
                routes[output] = []
            elif inputs := _linear_inputs(node):
                waiting += [(output, inputs), *((source, None) for _, source in inputs)]
    return routes


def _linear_inputs(node: Any) -> _Inputs:
    if not (match := _LINEAR.fullmatch(node.name())):
        return []
    inputs = [(place, edge) for place, edge in enumerate(node.next_functions) if edge[0] is not None]
    product = match[1] == "Mul" and len(inputs) > 1
    return [] if product or (match[1] == "Div" and inputs[-1][0] > 0) else inputs
