"""Cuts one of ZeRO's flat tensors, and its gradient, into the pieces of single parameters."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ....backends.torch_chunks import blocks
from ..topology import Piece

# The Triton kernels use vector loads where all of an element's arrays lie alike, modulo this many elements.
VECTOR = 8
VECTOR_DEVICES = ("cuda",)


class Partition:
    """The pieces in one flat master tensor, between stretches of padding."""

    def __init__(self, placed: Iterable[tuple[int, Piece]], length: int) -> None:
        kept = sorted((entry for entry in placed if entry[1].size > 0), key=lambda entry: entry[0])
        self._starts = [start for start, _ in kept]
        self.pieces = [piece for _, piece in kept]
        self.stretches = [slice(start, start + piece.size) for start, piece in kept]
        self.blocks = [blocks(piece.size) for piece in self.pieces]
        edges = sorted({0, length, *self._starts, *(stretch.stop for stretch in self.stretches)})
        self._sizes = [end - start for start, end in pairwise(edges)]
        self._places = [bisect_left(edges, start) for start in self._starts]

    def cut(self, flat: Tensor) -> list[Tensor]:
        """Views that are made anew at each step, since DeepSpeed moves and replaces these tensors."""
        views = flat.split_with_sizes(self._sizes)
        return [views[place] for place in self._places]

    def gradients(self, fragments: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        """The pieces' gradients, from fragments that together have the master tensor's layout."""
        fragments = [fragment.reshape(-1) for fragment in fragments]
        if len(fragments) == 1:
            gradients = self.cut(fragments[0])
        else:
            at = dict(zip(accumulate(map(Tensor.numel, fragments), initial=0), fragments, strict=False))
            found = zip(map(at.__getitem__, self._starts), self.pieces, strict=True)
            gradients = [g if g.numel() == piece.size else g[: piece.size] for g, piece in found]
        if weights and weights[0].device.type in VECTOR_DEVICES:
            # A partition may start at any even element. One copy costs less than two passes of scalar loads.
            astray = (g.numel() for g, x in zip(gradients, weights, strict=True) if phase(g) != phase(x))
            if 4 * sum(astray) > sum(self._sizes):
                return self.cut(torch.cat(fragments))
        return gradients


def phase(tensor: Tensor) -> int:
    return tensor.data_ptr() // tensor.itemsize % VECTOR
