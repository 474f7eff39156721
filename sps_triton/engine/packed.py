"""Converts a parameter's state to 8 bits and back.

Blocks are counted from the start of each shard, so a checkpoint holds the values and not their codes. It is
then laid out as Adam's is, and whatever can cut that anew can cut this.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from ..backends.torch_chunks import blocks, chunks, packed, unpacked
from ..formulas.packing import NEAREST
from ..sharding import is_dtensor, local

SCALES = "scales"
"""The key of a byte for each block and each tensor of the state, on this rank."""

type Stretches = Sequence[slice] | None
"""The shards in a flat parameter, or None if it is one shard."""


def _shards(tensor: Tensor, stretches: Stretches) -> list[Tensor]:
    return [local(tensor)] if stretches is None else [tensor[stretch] for stretch in stretches]


def _walk(values: Tensor, codes: Tensor, scales: Tensor, stretches: Stretches) -> Iterator[list[Tensor]]:
    """Matching chunks of the three."""
    for shard in zip(_shards(values, stretches), _shards(codes, stretches), strict=True):
        count = blocks(shard[0].numel())
        for views, rows in chunks(list(shard), scales[:count]) if count else ():
            yield [*views, cast(Tensor, rows)]
        scales = scales[count:]


def zeros(parameter: Tensor, keys: tuple[str, ...], stretches: Stretches) -> dict[str, Tensor]:
    count = sum(blocks(shard.numel()) for shard in _shards(parameter, stretches))
    scales = torch.zeros(count, len(keys), dtype=torch.uint8, device=local(parameter).device)
    return {**{key: torch.zeros_like(parameter, dtype=torch.int8) for key in keys}, SCALES: scales}


@torch.no_grad()
def pack(
    parameter: Tensor, saved: Mapping[str, Tensor], keys: tuple[str, ...], stretches: Stretches
) -> dict[str, Tensor]:
    """The nearest 8-bit state. The values may be on another device, and are fetched by chunks."""
    state = zeros(parameter, keys, stretches)
    for slot, key in enumerate(keys):
        whole = (
            torch.empty_like(parameter, dtype=saved[key].dtype).copy_(saved[key])
            if is_dtensor(parameter)
            else saved[key]
        )
        for values, codes, scales in _walk(whole, state[key], state[SCALES], stretches):
            codes[...], scales[:, slot] = packed(values.to(codes.device), NEAREST, slot)
    return state


@torch.no_grad()
def unpack(state: Mapping[str, Tensor], keys: tuple[str, ...], stretches: Stretches) -> dict[str, Tensor]:
    """The same values in bfloat16. They go to the host where they can, since a card may have no room."""
    result = {key: value for key, value in state.items() if key != SCALES}
    for slot, key in enumerate(keys):
        home = None if is_dtensor(state[key]) else "cpu"
        result[key] = torch.zeros_like(state[key], dtype=torch.bfloat16, device=home)
        for values, codes, scales in _walk(result[key], state[key], state[SCALES], stretches):
            values.copy_(unpacked(codes, scales, slot).bfloat16())
    return result
