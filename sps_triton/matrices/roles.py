"""Tells a model's hidden matrices from its other weights. Whatever is in doubt is not one."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module

from ..sharding import whole_shape

_WRAPPER = re.compile(r"\.?(_\w+_wrapped_module|_orig_mod)")
_TABLE = re.compile("embed|norm", re.IGNORECASE)
_EXPERTS = re.compile("expert|moe", re.IGNORECASE)
_ADAPTER = re.compile("lora|adapter", re.IGNORECASE)
_HEAD = re.compile(r"(^|[._])(heads?|classifier|score|logits|embed_out|tied_modules)\.")
_QKV = re.compile(r"(qkv(_proj)?|c_attn|W_pack|query_key_value)\.weight$|in_proj_weight$")


class Stack(NamedTuple):
    """How a tensor's elements, in their logical order, make matrices."""

    depth: int
    rows: int
    columns: int
    turns: int = 1
    """Each matrix comes in this many equal runs, in turn with the others' runs."""

    @property
    def size(self) -> int:
        return self.depth * self.rows * self.columns

    @property
    def side(self) -> int:
        return min(self.rows, self.columns)


class Role(NamedTuple):
    stack: Stack | None
    """What it would be as matrices."""
    hidden: bool


def by_shape(shape: Sequence[int], groups: int | None = None) -> Stack | None:
    """A convolution of `groups` groups has a matrix for each. Otherwise the last two dimensions make one."""
    if len(shape) < 2:
        return None
    if groups is None:
        stack = Stack(math.prod(shape[:-2]), shape[-2], shape[-1])
    else:
        stack = Stack(groups, shape[0] // groups, math.prod(shape[1:]))
    return stack if stack.side > 1 else None


def _query_key_value(fused: Stack, name: str, layer: Module, attention: Module) -> Stack:
    _, outputs, inputs, _ = fused
    if type(layer).__name__ == "Conv1D":  # GPT-2's, which is stored transposed
        inputs, outputs = outputs, inputs
        return fused if outputs % inputs else Stack(outputs // inputs, inputs, inputs, turns=inputs)
    if "query_key_value" in name:  # GPT-NeoX's, which has the three for one head after another
        head = getattr(attention, "head_size", None) or getattr(attention, "head_dim", None)
        return Stack(3, inputs, inputs, turns=inputs // head) if head and outputs == 3 * inputs else fused
    # With grouped queries, the query is cut into blocks of the key's size.
    keys = (outputs - inputs) // 2
    rows = keys if keys > 1 and inputs % keys == outputs % keys == 0 else outputs // 3
    return Stack(outputs // rows, rows, inputs) if rows > 1 and outputs % rows == 0 else fused


def _gate_and_value(fused: Stack, following: Stack) -> Stack:
    """A layer has both if the next one takes half of its outputs back to its inputs."""
    gated = following == (fused.depth, fused.columns, fused.rows / 2, 1)
    return Stack(2 * fused.depth, following.columns, fused.columns) if gated else fused


def roles(model: Module, has_head: bool = True) -> dict[Tensor, Role]:
    """Of all its parameters but the vectors. Of a pipeline's stages, only the last ends in a head."""
    found: dict[Tensor, Role] = {}
    others: set[Tensor] = set()  # a weight that is tied to one of these is one too
    previous: tuple[Tensor, Stack] | None = None
    for path, layer in model.named_modules(remove_duplicate=False):
        for name, weight in layer.named_parameters(_WRAPPER.sub("", path), recurse=False):
            shape, kind, convolves = whole_shape(weight), type(layer).__name__, hasattr(layer, "kernel_size")
            if len(shape) < 2:
                continue
            stack = by_shape(shape, getattr(layer, "groups", 1) if convolves else None)
            if len(shape) > 2 and not convolves:
                maps = bool(_EXPERTS.search(f"{kind} {path}")) and "bias" not in name
            else:
                maps = "weight" in name and not _TABLE.search(kind)
            if maps and stack and _QKV.search(name) and not convolves:
                stack = _query_key_value(stack, name, layer, model.get_submodule(path.rpartition(".")[0]))
            found[weight] = Role(stack, hidden=True)
            if not (maps and stack) or _HEAD.search(name) or _ADAPTER.search(name):
                others.add(weight)
            if maps and not _ADAPTER.search(name):
                if previous and stack and previous[0] is not weight:
                    found[previous[0]] = Role(_gate_and_value(previous[1], stack), hidden=True)
                previous = (weight, stack) if stack else None
    if previous and has_head:
        others.add(previous[0])
    return {weight: Role(role.stack, weight not in others) for weight, role in found.items()}
