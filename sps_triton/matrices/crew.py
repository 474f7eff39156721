"""The ranks that hold the same matrices between them, and the buffers through which they hand them on."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter

import torch
import torch.distributed as dist
from torch import Tensor

from ..sharding import Box, Place
from .roles import Stack
from .schedule import Job, Leg, Round, schedule

# The kernels use vector loads where all of an element's arrays lie alike, modulo this many elements.
_VECTOR = 8


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


class Crew:
    """All its matrices are cut over the same ranks, have the same copies, and are on one device."""

    def __init__(self, matrices: Sequence[tuple[Place, Stack]], dtype: torch.dtype) -> None:
        places, stacks = zip(*matrices, strict=True)
        self.cut, self.copies = places[0].cut, places[0].copies
        self.rank, copy, count = self.cut.rank, 0, 1
        for ranks in self.copies:
            copy, count = copy * ranks.size + ranks.rank, count * ranks.size
        self.first = copy * self.cut.size
        """The number, as an owner, of the first rank of this copy."""
        held: list[list[int | Box]] = [[place.box or place.values.numel() for place in places]]
        if self.cut.size > 1:
            dist.all_gather_object(held := held * self.cut.size, held[self.rank], self.cut.group)
        rounds = schedule(stacks, list(zip(*held, strict=True)), count)

        legs = [leg for each in rounds for leg in each.legs]
        own = max(leg.load[self.rank] + 2 * _VECTOR * len(leg.jobs) for leg in legs)
        owned = max(each.load[self.first + self.rank] for each in rounds)
        self.scratch = torch.zeros(own, dtype=dtype, device=places[0].values.device)
        self.workspace, self.outbox, self.inbox = (
            torch.zeros(size, dtype=dtype, device=places[0].device)
            for size in (owned, own * (self.cut.size > 1), owned * (self.cut.size > 1))
        )
        self.rounds = [
            ([Transfer(self, leg, places) for leg in each.legs], list(self._batches(each))) for each in rounds
        ]

    def _batches(self, of: Round) -> Iterator[tuple[Tensor, Stack]]:
        """This rank's jobs in a round, as a stretch of the workspace for each shape."""
        jobs = (job for leg in of.legs for job in leg.jobs if job.owner == self.first + self.rank)
        for stack, alike in groupby(sorted(jobs, key=attrgetter("offset")), attrgetter("stack")):
            first, *others = alike
            yield self.workspace.narrow(0, first.offset, stack.size * (1 + len(others))), stack


class Transfer:
    """One leg's way between this rank's `pieces`, which lie in the crew's scratch, and the owners."""

    def __init__(self, crew: Crew, leg: Leg, places: Sequence[Place]) -> None:
        self._cut, self._copies = crew.cut, crew.copies
        flat, end = {}, 0
        for i in dict.fromkeys(job.tensor for job in leg.jobs):
            values = places[i].values
            # The layout must be the same in all copies.
            phase = 0 if crew.copies else values.data_ptr() // values.itemsize
            end += (phase - end) % _VECTOR
            flat[i], end = crew.scratch.narrow(0, end, values.numel()), end + values.numel()
        self.pieces = {places[i].parameter: piece.view(places[i].values.shape) for i, piece in flat.items()}
        self._scratch = crew.scratch[:end]

        def whole(job: Job, rank: int) -> Tensor:
            size, stride, offset = job.spans[rank].box
            return crew.workspace.as_strided(size, stride, job.offset + offset)

        me, size = crew.rank, crew.cut.size
        jobs = sorted((j for j in leg.jobs if 0 <= j.owner - crew.first < size), key=attrgetter("owner"))
        self._talks = any(rank != job.owner - crew.first for job in jobs for rank in job.spans)
        self._sent, self._received = [0] * size, [0] * size
        # Pairs of views: of the scratch and where that goes, and of the inbox and the workspace.
        self._own: list[Tensor] = []
        self._posted: list[Tensor] = []
        self._arrived: list[Tensor] = []
        self._whole: list[Tensor] = []
        sent = received = 0
        for job in (job for job in jobs if me in job.spans):
            (start, box), owner = job.spans[me], job.owner - crew.first
            self._own.append(flat[job.tensor].narrow(0, start, box.length).view(box.size))
            if owner == me:
                self._posted.append(whole(job, me))
                continue
            self._posted.append(crew.outbox.narrow(0, sent, box.length).view(box.size))
            self._sent[owner] += box.length
            sent += box.length
        mine = [job for job in jobs if job.owner - crew.first == me]
        for rank, job in ((r, job) for r in range(size) if r != me for job in mine if r in job.spans):
            box = job.spans[rank].box
            self._whole.append(whole(job, rank))
            self._arrived.append(crew.inbox.narrow(0, received, box.length).view(box.size))
            self._received[rank] += box.length
            received += box.length
        self._outbox, self._inbox = crew.outbox[:sent], crew.inbox[:received]

    def to_owners(self) -> None:
        _copy(self._posted, self._own)
        if self._talks:
            dist.all_to_all_single(self._inbox, self._outbox, self._received, self._sent, self._cut.group)
            _copy(self._whole, self._arrived)

    def from_owners(self) -> None:
        if self._talks:
            _copy(self._arrived, self._whole)
            dist.all_to_all_single(self._outbox, self._inbox, self._sent, self._received, self._cut.group)
        if self._copies:
            self._scratch.zero_()
        _copy(self._own, self._posted)
        for ranks in self._copies if len(self._scratch) else ():
            ranks.add_up(self._scratch)  # each element is zero in all copies but its owner's
