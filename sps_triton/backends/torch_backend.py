"""The formulas on torch operations: any device, any strides, one chunk at a time."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..formulas.packing import noise_at
from ..formulas.primitives import Buffer, Value, store
from ..formulas.records import PARTIAL_WIDTH, read_move
from ..formulas.rounding import WIDE, narrow, noise_key
from ..kernels.chunks import begin, weigh
from ..kernels.table import storage
from ..rules import stage
from ..rules.rule import Rule
from .interface import Bucket, Losses, ScalarStage, Shards
from .torch_chunks import chunks, packed, unpacked


def readable(buffer: Tensor) -> Buffer:
    """Python floats where reading them waits for nothing: they are far quicker than 0-d tensors."""
    return buffer.tolist() if buffer.is_cpu else buffer


@contextmanager
def _writable(buffer: Tensor) -> Iterator[Buffer]:
    values = readable(buffer)
    yield values
    if values is not buffer:
        buffer.numpy()[:] = values


class TorchBucket(Bucket):
    """For whatever the compiled backends do not take."""

    def _operands(self, shards: Shards, i: int, factor: Value, states: int) -> Iterator[Value]:
        """Each chunk's views and scales, and its g, d and v. g stands in for state that is not read."""
        real = self.signature.real
        for chunk, scales in chunks(shards.arrays(i), shards.scales[i] if shards.scales else None):
            g, state = chunk[1].to(real), chunk[2 : 2 + states]
            if scales is not None:
                state = [unpacked(codes, scales, slot) for slot, codes in enumerate(state)]
            yield chunk, scales, [g * factor, *(array.to(real) for array in state), g, g][:3]

    def reduce(self, shards: Shards, settings: Tensor, tracker: Tensor) -> Tensor:
        signature, prepare, home = self.signature, self.signature.direction.prepare, settings.device
        options, scalars = readable(settings), readable(tracker)
        partials = torch.empty(len(self.members), PARTIAL_WIDTH, dtype=torch.float64, device=home)
        for row, i in zip(partials, self.members, strict=True):
            factor, coefficients, _ = begin(options, scalars, shards.group[i], prepare, signature.real, False)
            totals = torch.zeros(3, dtype=torch.float64, device=home)
            for _, _, (g, d, v) in self._operands(shards, i, factor, signature.states[0]):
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
            for chunk, scales, operands in self._operands(shards, i, factor, signature.states[1]):
                x = chunk[0].to(signature.real)
                results = signature.direction.update(x, *operands, coefficients)
                if storages != (WIDE, WIDE) or signature.packed:
                    index = (torch.arange(x.numel(), device=x.device) + start).int().view(x.shape)
                    results = narrow(results[0], results[1], results[2], index, *storages)
                    start = start + x.numel()
                writes = list(zip([chunk[0], *chunk[2:]], results, strict=False))
                if signature.packed:
                    noise, state, writes = noise_at(index), writes[1:], writes[:1]
                    for slot, (codes, values) in enumerate(state):
                        writes += zip((codes, scales[:, slot]), packed(values, noise, slot), strict=True)
                for array, result in writes:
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
