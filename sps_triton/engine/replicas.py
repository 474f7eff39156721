"""Checks, on the first step, that the tensors taken to be replicas have the same gradient on every rank."""

import math
from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from ..backends.interface import Shards
from ..backends.plan import Plan
from ..formulas.records import FIRST_REPLICA, PARTIAL_WIDTH, Partial, Replicas
from ..sharding import Groups, Ranks, add_up_over

# Relative. Replicas under tensor parallelism compute their gradients separately, so rounding may differ.
TOLERANCE = 1e-4


def contribute(
    shards: Shards,
    presumed: Mapping[int, Groups],
    plan: Plan,
    sums: Tensor,
    settings: Tensor,
    tracker: Tensor,
) -> None:
    """Put Σ g² of the presumed replicas, and its square, among the sums that the ranks exchange.

    `presumed` maps a shard to the process groups over which one whole copy of its tensor is spread.
    """
    members = defaultdict(list)
    for i, groups in presumed.items():
        members[groups].append(i)
    total = sums.new_zeros(())
    for groups, indices in members.items():
        squares = Partial(*plan.reduce(shards.select(indices), settings, tracker, exact=False).sum(0)).squares
        add_up_over(groups, squares)
        total += squares
    sums[FIRST_REPLICA], sums[FIRST_REPLICA + 1] = Replicas(squares=total, squared=total * total)


def verify(sums: Tensor, ranks: Ranks) -> bool:
    """Whether the exchanged sums settle the matter. They do so on every rank alike."""
    values = sums.tolist()
    found = Replicas(*values[FIRST_REPLICA:])
    mean = found.squares / ranks.size
    variance = found.squared / ranks.size - mean * mean
    if math.isfinite(variance) and variance > (TOLERANCE * mean) ** 2:
        raise RuntimeError(
            f"The {ranks.size} ranks have different gradients for parameters that look like replicas. If "
            "they train one model, wrap it in DistributedDataParallel and let the step's last backward "
            'synchronise. If they do not, pass process_group="local", or the group that trains this one.'
        )
    return math.isfinite(variance) and 0 < Partial(*values[:PARTIAL_WIDTH]).squares < math.inf
