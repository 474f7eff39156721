"""The formulas on torch operations: any device, any strides, one chunk at a time."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..formulas.primitives import Buffer, Value, store
from ..formulas.records import PARTIAL_WIDTH, read_move
from ..formulas.rounding import WIDE, narrow, noise_key
from ..kernels.chunks import before_reduce, before_update, weigh
from ..kernels.table import Signature, storage
from ..rules import stage
from ..rules.rule import Rule
from .interface import Losses, Shards

# A chunk's temporaries fit in a CPU's cache; on an accelerator a chunk has to outweigh its launches.
CPU_CHUNK = 1 << 16
DEVICE_CHUNK = 1 << 22


def readable(buffer: Tensor) -> Buffer:
    """Python floats where reading them waits for nothing: they are far quicker than 0-d tensors."""
    return buffer.tolist() if buffer.is_cpu else buffer


@contextmanager
def _writable(buffer: Tensor) -> Iterator[Buffer]:
    values = readable(buffer)
    yield values
    if values is not buffer:
        buffer.numpy()[:] = values


def _chunks(arrays: list[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """Matching views of at most `limit` elements, in the order of the first array's memory."""
    first = arrays[0]
    order = sorted(range(first.ndim), key=first.stride, reverse=True)
    arrays = [array.permute(order) for array in arrays]
    if all(array.is_contiguous() for array in arrays):
        arrays = [array.view(-1) for array in arrays]
    inner = first.numel() // len(arrays[0])
    if inner <= limit:
        yield from map(list, zip(*(array.split(limit // inner) for array in arrays), strict=True))
    else:
        for rows in zip(*arrays, strict=True):
            yield from _chunks(list(rows), limit)


class TorchBucket:
    """A `Bucket` for whatever the compiled backends do not take."""

    def __init__(self, shards: Shards, members: list[int], signature: Signature) -> None:
        self.device = shards.x[members[0]].device
        self._members = members
        self._signature = signature
        self._limit = CPU_CHUNK if self.device.type == "cpu" else DEVICE_CHUNK

    def _operands(self, chunk: list[Tensor], factor: Value, states: int) -> list[Tensor]:
        """g, d and v in the type of the arithmetic; g stands in for those that are not read."""
        g, *state = (array.to(self._signature.real) for array in chunk[1 : 2 + states])
        return [g * factor, *state, g, g][:3]

    def reduce(self, shards: Shards, addresses: list[int], settings: Tensor, tracker: Tensor) -> Tensor:
        signature, home = self._signature, settings.device
        options, scalars = readable(settings), readable(tracker)
        partials = torch.empty(len(self._members), PARTIAL_WIDTH, dtype=torch.float64, device=home)
        for row, i in zip(partials, self._members, strict=True):
            factor, *given = before_reduce(options, scalars, shards.group[i], signature.real)
            coefficients = signature.direction.prepare(*given, signature.real)
            totals = torch.zeros(3, dtype=torch.float64, device=home)
            for chunk in _chunks(shards.arrays(i), self._limit):
                g, d, v = self._operands(chunk, factor, signature.states[0])
                terms = *signature.terms(g, d, v, coefficients), g * g
                totals += torch.stack([term.sum() for term in terms]).to(home)
            norm, inner, squares = readable(totals)
            size = norm * 0 + shards.x[i].numel()  # a tensor where the sums are
            with _writable(row) as values:
                store(
                    values,
                    0,
                    weigh(norm, inner, squares, size, shards.copies[i], options, shards.group[i]),
                    True,
                )
        return partials

    def update(self, shards: Shards, settings: Tensor, tracker: Tensor) -> None:
        signature = self._signature
        options, scalars = readable(settings), readable(tracker)
        accepted = read_move(scalars).skip_run == 0
        if accepted is False:
            return
        storages = storage(signature.x), storage(signature.state)
        for i in self._members:
            factor, group, move, t = before_update(options, scalars, shards.group[i], signature.real)
            coefficients = signature.direction.prepare(group, move, t, signature.real)
            start = noise_key(t, shards.seed[i])
            for chunk in _chunks(shards.arrays(i), self._limit):
                x = chunk[0].to(signature.real)
                operands = self._operands(chunk, factor, signature.states[1])
                results = signature.direction.update(x, *operands, coefficients)
                if storages != (WIDE, WIDE):
                    index = (torch.arange(x.numel(), device=x.device) + start).int().view(x.shape)
                    results = narrow(results[0], results[1], results[2], index, *storages)
                    start = start + x.numel()
                for array, result in zip([chunk[0], *chunk[2:]], results, strict=False):
                    array.copy_(result if accepted is True else torch.where(accepted, result, array))


class TorchScalars:
    """The `ScalarStage` on Python floats, or on 0-d tensors if the tracker is on an accelerator."""

    def __init__(self, rule: Rule, normalised: bool) -> None:
        self._rule = rule.choose, len(rule.state), normalised

    def collect(
        self, partials: Tensor, losses: Losses, sums: Tensor, settings: Tensor, tracker: Tensor, decide: bool
    ) -> None:
        torch.sum(partials, dim=0, out=sums[:PARTIAL_WIDTH])
        with _writable(sums) as totals:
            stage.add_losses(
                totals, readable(losses.values), readable(losses.targets), losses.count, readable(settings)
            )
        if decide:
            self.decide(sums, settings, tracker)

    def decide(self, sums: Tensor, settings: Tensor, tracker: Tensor) -> None:
        with _writable(tracker) as scalars:
            stage.decide(readable(sums), readable(settings), scalars, *self._rule)
