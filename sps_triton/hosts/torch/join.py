"""`DistributedDataParallel.join()`: a rank that has run out of batches still takes part in each step.

It waits in an all-reduce that counts the ranks which begin a forward. A step announces itself there with a
negative count, so a step may have any number of forwards.
"""

from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ...backends.interface import Shards
from ...optim import PolyakOptimizer
from ...sharding import Ranks
from ..registry import Host, Original, shadowed

HOST = Host("torch")
JOIN = HOST.uses("Join", "_enable", "_joinables", "_get_num_nonjoined_procs", why="Joined ranks wait there.")
DDP = HOST.uses("DistributedDataParallel", "_divide_by_initial_world_size", why="The loss is divided alike.")


class _Uneven(ExitStack):
    """The optimizers of one model, while they are inside a `Join`."""

    def __init__(self, join: Any, model: DistributedDataParallel, optimizers: list[PolyakOptimizer]) -> None:
        super().__init__()
        self._model, self._optimizers, self._ranks = model, optimizers, Ranks.of(model.process_group)
        self._steps, self._missed = [optimizer.take_step for optimizer in optimizers], set[int]()
        for place, optimizer in enumerate(optimizers):
            self.enter_context(shadowed(optimizer, take_step=partial(self._step, place), steps_unevenly=True))
        self.enter_context(shadowed(join, _get_num_nonjoined_procs=self._wait))

    def _add_up(self, value: int) -> int:
        self._ranks.add_up(total := torch.full((1,), float(value), device=self._model.join_device))
        return int(total)

    def _step(self, place: int, shards: Shards, ranks: Ranks, **how: Any) -> None:
        active = -self._add_up(-1)
        self._add_up(place)
        shards.copies = [active] * len(shards.x)
        share = 1 / (ranks.size if self._model._divide_by_initial_world_size else active)
        how.update(loss_share=share, presumed=None)
        self._steps[place](shards, ranks, **how)

    @torch.no_grad()
    def _wait(self) -> int:
        while (count := self._add_up(0)) < 0:
            self._missed.add(place := self._add_up(0) // -count)
            self._steps[place](Shards(), self._ranks, loss_share=0.0)
        if not count:
            self._share_state()
        return count

    def _share_state(self) -> None:
        """DDP sends the weights of a rank that took every step. Replicas with other state would part."""
        group, reports = self._ranks.group, [(self._missed, [[0]])] * self._ranks.size
        held = [[i for i, p in enumerate(each.parameters()) if p in each.state] for each in self._optimizers]
        dist.all_gather_object(reports, (self._missed, held), group)
        source = [missed for missed, _ in reports].index(set())
        for place in sorted({place for missed, _ in reports for place in missed}):
            optimizer, parameters = self._optimizers[place], self._optimizers[place].parameters()
            state = chain(*optimizer.state_of([parameters[i] for i in reports[source][1][place]]))
            for tensor in [optimizer.tracker.on(self._model.join_device), *state]:
                dist.broadcast(tensor, group=group, group_src=source)


_JOIN = {"why": "All ranks take part in each step.", "otherwise": "Uneven inputs end in an error."}


@HOST.patch("torch.distributed.algorithms.join:Join.__enter__", **_JOIN)
def _enter(original: Original[None], join: Any) -> None:
    together = [ours for ours in PolyakOptimizer.live if ours.process_group != "local"]
    if together := [ours for ours in together if not ours.sole_holder]:
        JOIN.require(join)
        model = join._joinables[0]
        if join._enable and isinstance(model, DistributedDataParallel):
            DDP.require(model)
            held = set(model.parameters())
            if optimizers := [ours for ours in together if not held.isdisjoint(ours.parameters())]:
                join.polyak = _Uneven(join, model, optimizers[::-1])  # the unused ones are the oldest
    return original(join)


@HOST.patch("torch.distributed.algorithms.join:Join.__exit__", **_JOIN)
def _exit(original: Original[None], join: object, *args: object, **kwargs: object) -> None:
    with vars(join).pop("polyak", ExitStack()):
        return original(join, *args, **kwargs)
