"""Gives each matrix one owner, and packs the work so that no buffer outgrows a bucket.

Every rank works this out alike. In a round, the owners collect their matrices, orthogonalise them and return
them. They are collected and returned in legs, each of which has up to a bucket of any rank's own elements.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from ..sharding import Box
from .roles import Stack

# In elements. A matrix that is larger makes a bucket of its own.
BUCKET = 1 << 25


class Span(NamedTuple):
    """A rank's elements of a job: where they start among its own of that tensor, and where they belong."""

    start: int
    box: Box


@dataclass(eq=False)
class Job:
    """One matrix, or a whole stack whose matrices are not runs on the ranks."""

    tensor: int
    stack: Stack
    spans: dict[int, Span]
    owner: int = -1
    """Its rank among those that the tensor is cut over, plus as many for each copy of them before its own."""
    offset: int = 0
    """In the owner's workspace."""

    @property
    def cost(self) -> int:
        return self.stack.size * self.stack.side


@dataclass
class Leg:
    jobs: list[Job] = field(default_factory=list)
    load: Counter[int] = field(default_factory=Counter)


@dataclass
class Round:
    legs: list[Leg] = field(default_factory=list)
    load: Counter[int] = field(default_factory=Counter)


def _jobs(tensor: int, stack: Stack, held: Sequence[int | Box]) -> Iterator[Job]:
    """A rank that holds a number of elements has those that follow the lower ranks'."""
    if boxes := {rank: Span(0, box) for rank, box in enumerate(held) if isinstance(box, Box)}:
        yield Job(tensor, stack, boxes)
        return
    each = stack if stack.turns > 1 else stack._replace(depth=1)
    size, jobs = each.size, [Job(tensor, each, {}) for _ in range(stack.depth // each.depth)]
    ends = accumulate((length for length in held if isinstance(length, int)), initial=0)
    for rank, (first, end) in enumerate(pairwise(ends)):
        for k in range(first // size, -(-end // size)) if end > first else ():
            low, high = max(first, k * size), min(end, (k + 1) * size)
            jobs[k].spans[rank] = Span(low - first, Box((high - low,), (1,), low - k * size))
    yield from jobs


def _choose_owners(by_tensor: list[list[Job]], ranks: int, copies: int) -> None:
    """Each goes to the idlest. Only experts, of which every rank has as many, stay where they are."""
    loads = [0] * (ranks * copies)
    for jobs in by_tensor:
        homes = Counter(rank for job in jobs for rank in job.spans)
        staying = len(homes) == ranks and set(homes.values()) == {len(jobs) / ranks}
        for job in jobs:
            able = range(min(job.spans), len(loads), ranks) if staying else range(len(loads))
            job.owner = min(able, key=loads.__getitem__)
            loads[job.owner] += job.cost


def _with_room[B: (Leg, Round)](buckets: list[B], need: Mapping[int, int], new: B) -> B:
    for bucket in buckets:
        if all(not bucket.load[rank] or bucket.load[rank] + size <= BUCKET for rank, size in need.items()):
            return bucket
    buckets.append(new)
    return new


def schedule(stacks: Sequence[Stack], held: Sequence[Sequence[int | Box]], copies: int) -> list[Round]:
    """`held` has, for each tensor, what each of the ranks that it is cut over holds."""
    # The dearest first, for the balance, and those of one shape together, so that they make one batch.
    order = sorted(range(len(stacks)), key=lambda i: (stacks[i].side, stacks[i][1:]), reverse=True)
    by_tensor = [list(_jobs(i, stacks[i], held[i])) for i in order]
    _choose_owners(by_tensor, len(held[0]), copies)
    rounds: list[Round] = []
    for jobs in by_tensor:
        owned, own = Counter[int](), Counter[int]()
        for job in jobs:
            owned[job.owner] += job.stack.size
            own.update({rank: span.box.length for rank, span in job.spans.items()})
        chosen = _with_room(rounds, owned, Round())
        for job in jobs:
            job.offset = chosen.load[job.owner]
            chosen.load[job.owner] += job.stack.size
        leg = _with_room(chosen.legs, own, Leg())
        leg.jobs += jobs
        leg.load += own
    return rounds
