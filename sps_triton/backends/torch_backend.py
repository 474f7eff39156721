"""The formulas on torch operations: any device, any strides, one chunk at a time."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..formulas.primitives import Buffer, Value, store
from ..formulas.records import PARTIAL_WIDTH, read_move
from ..formulas.rounding import WIDE, narrow, noise_key
from ..kernels.chunks import begin, weigh
from ..kernels.table import storage
from ..rules import stage
from ..rules.rule import Rule
from .interface import Bucket, Losses, ScalarStage, Shards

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


class TorchBucket(Bucket):
    """For whatever the compiled backends do not take."""

    @property
    def _limit(self) -> int:
        return CPU_CHUNK if self.device.type == "cpu" else DEVICE_CHUNK

    def _operands(self, chunk: list[Tensor], factor: Value, states: int) -> list[Tensor]:
        """g, d and v in the type of the arithmetic; g stands in for those that are not read."""
        g, *state = (array.to(self.signature.real) for array in chunk[1 : 2 + states])
        return [g * factor, *state, g, g][:3]

    def reduce(self, shards: Shards, addresses: list[int], settings: Tensor, tracker: Tensor) -> Tensor:
        signature, prepare, home = self.signature, self.signature.direction.prepare, settings.device
        options, scalars = readable(settings), readable(tracker)
        partials = torch.empty(len(self.members), PARTIAL_WIDTH, dtype=torch.float64, device=home)
        for row, i in zip(partials, self.members, strict=True):
            factor, coefficients, _ = begin(options, scalars, shards.group[i], prepare, signature.real, False)
            totals = torch.zeros(3, dtype=torch.float64, device=home)
            for chunk in _chunks(shards.arrays(i), self._limit):
                g, d, v = self._operands(chunk, factor, signature.states[0])
                terms = *signature.terms(g, d, v, coefficients), g * g
                totals += torch.stack([term.sum() for term in terms]).to(home)
            norm, inner, squares = readable(totals)
            size = norm * 0 + shards.x[i].numel()  # a tensor where the sums are
            weighed = weigh(norm, inner, squares, size, shards.copies[i], options, shards.group[i])
            with _writable(row) as values:
                store(values, 0, weighed, True)
        return partials

    def update(self, shards: Shards, settings: Tensor, tracker: Tensor) -> None:
        signature, prepare = self.signature, self.signature.direction.prepare
        options, scalars = readable(settings), readable(tracker)
        accepted = read_move(scalars).skip_run == 0
        if accepted is False:
            return
        storages = storage(signature.x), storage(signature.state)
        for i in self.members:
            factor, coefficients, t = begin(options, scalars, shards.group[i], prepare, signature.real, True)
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


def scalar_stage(rule: Rule, normalised: bool) -> ScalarStage:
    """On Python floats, or on 0-d tensors if the tracker is on an accelerator."""

    def run(
        partials: Tensor | None, losses: Losses, sums: Tensor, settings: Tensor, tracker: Tensor, decide: bool
    ) -> None:
        options = readable(settings)
        if partials is not None:
            torch.sum(partials, dim=0, out=sums[:PARTIAL_WIDTH])
            with _writable(sums) as totals:
                stage.add_losses(
                    totals, readable(losses.values), readable(losses.targets), losses.length, options
                )
        if decide:
            with _writable(tracker) as scalars:
                stage.decide(readable(sums), options, scalars, rule.choose, len(rule.state), normalised)

    return run
