"""Checks, on the first step, that the tensors taken to be replicas have the same gradient on every rank."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..backends.choice import Backend
from ..backends.interface import Shards
from ..backends.plan import Plan
from ..rules.slots import REPLICA_SQUARES, REPLICA_SUM, SQUARES
from ..sharding import Ranks

# Relative. Replicas under tensor parallelism compute their gradients separately, so rounding may differ.
TOLERANCE = 1e-4
SLOTS = slice(REPLICA_SUM, REPLICA_SQUARES + 1)


def contribute(
    shards: Shards,
    presumed: Mapping[int, Any],
    backend: Backend,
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
        squares = (
            Plan(backend).reduce(shards.select(indices), settings, tracker, inner=False)[:, SQUARES].sum()
        )
        for group in groups:
            Ranks(group, dist.get_world_size(group)).add_up(squares)
        total += squares
    sums[REPLICA_SUM] = total
    sums[REPLICA_SQUARES] = total * total


def verify(sums: Tensor, ranks: Ranks) -> bool:
    """Whether the exchanged sums settle the matter. They do so on every rank alike."""
    values = sums.tolist()
    mean = values[REPLICA_SUM] / ranks.size
    variance = values[REPLICA_SQUARES] / ranks.size - mean * mean
    if math.isfinite(variance) and variance > (TOLERANCE * mean) ** 2:
        raise RuntimeError(
            f"The {ranks.size} ranks have different gradients for parameters that look like replicas. If "
            "they train one model, wrap it in DistributedDataParallel and let the step's last backward "
            'synchronise. If they do not, pass process_group="local", or the group that trains this one.'
        )
    return math.isfinite(variance) and 0 < values[SQUARES] < math.inf
