"""Ulysses, which adds up the gradients of the ranks that share a sequence. So their losses are added too."""

import torch
import torch.distributed as dist

from ...engine.options import BatchTarget
from ...optim import PolyakOptimizer
from .host import Engine
from .modes import explain
from .topology import Topology


class Sequences:
    def __init__(self, engine: Engine, optimizer: PolyakOptimizer, topology: Topology) -> None:
        self._optimizer, self._topology = optimizer, topology
        self._group, self._device = engine.get_sequence_parallel_group(), engine.device
        self.whole_losses = False
        """Set by the adapter of a host that gives each rank's loss the value of the whole sequence's."""
        self._are_parts = False
        if isinstance(optimizer.target, BatchTarget):
            reason = "would show the teacher a part of each sequence"
            raise ValueError(
                explain("sequence parallelism", reason, "use a number as the target, or set_target")
            )

    def loss_share(self) -> float:
        """This rank's weight in the global loss. Ranks whose losses are equal have not given their parts."""
        if self.whole_losses:
            return self._topology.loss_share
        if not self._are_parts:
            loss = float(self._optimizer.window.losses(self._device).values.sum())
            ends = torch.tensor([loss, -loss], dtype=torch.float64, device=self._device).nan_to_num(0.0)
            dist.all_reduce(ends, op=dist.ReduceOp.MAX, group=self._group)
            found = torch.stack([ends.sum() != 0, ends[0] != 0]).double()
            self._topology.ranks.add_up(found)
            self._are_parts, says_something = map(bool, found)
            if says_something and not self._are_parts:
                raise RuntimeError(
                    "The ranks that share a sequence gave engine.backward() the same loss, which may or "
                    "may not be meant to add up as their gradients do. Give each rank's own part: the sum of "
                    "its tokens' losses, over the number of labels in the whole sequence."
                )
        return self._topology.loss_share * dist.get_world_size(self._group)
