"""Tells `SPSMuon` where ZeRO has put its matrices."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ...matrices.roles import Stack
from ...optim import SPSMuon
from ...sharding import Place, Ranks
from .host import Engine
from .layouts import Flat, Layout
from .topology import Topology
from .values import setting

_INSTEAD = 'use ZeRO alone, or put it in a group with "muon": False'


def ends_in_a_head(engine: Engine) -> bool:
    """A pipeline's last stage does, unless its head is tied to the first one's embedding."""
    module: Any = engine.module
    return not engine.pipeline_parallelism or (
        module.stage_id + 1 == module.num_stages and not module.tied_modules
    )


def set_apart(optimizer: SPSMuon) -> None:
    """A flat master tensor can do without a second moment only if all of its group are matrices."""
    groups = []
    for group in optimizer.param_groups:
        group.pop("param_names", None)
        for is_matrix in (True, False):
            members = [p for p in group["params"] if bool(optimizer.stack_of(p, group)) == is_matrix]
            if any(p.requires_grad for p in members):
                groups.append({**group, "params": members})
    optimizer.param_groups[:] = groups


class Matrices:
    """Made before DeepSpeed's wrapper replaces the parameters in the optimizer's groups."""

    def __init__(self, engine: Engine, optimizer: SPSMuon, topology: Topology) -> None:
        if setting(engine._config._param_dict, "zero_optimization.offload_optimizer.device") == "nvme":
            raise ValueError(
                "SPSMuon does not run with the optimizer offloaded to NVMe, which keeps the parts of a round "
                'of matrices out of memory: offload it to the "cpu", or use SPSAdam.'
            )
        self._optimizer, self._topology, self._device = optimizer, topology, engine.device
        self._stacks: dict[Tensor, Stack] = {
            p: stack
            for group in optimizer.param_groups
            for p in group["params"]
            if (stack := optimizer.stack_of(p, group))
        }
        tied = {weight for weight, _ in topology.tied}
        for p in filter(lambda p: p.requires_grad, self._stacks):
            if p in tied or (topology.tensor_ranks > 1 and topology.is_split(p)):
                mode = "tied between a pipeline's stages" if p in tied else "cut by tensor parallelism"
                name = topology.names.get(p, "a matrix")
                raise ValueError(f"SPSMuon cannot orthogonalise {name}, which is {mode}: {_INSTEAD}.")

    def bind(self, layout: Layout[Any]) -> None:
        held = {master: {p in self._stacks for p in members} for master, members in layout.contents()}
        pure = all(len(kinds) < 2 for kinds in held.values())
        lean = {master: pure and True in kinds for master, kinds in held.items()}
        self._optimizer.spread_by_host(lambda: self._places(layout), lean)

    def _places(self, layout: Layout[Any]) -> Iterator[tuple[Place, Stack]]:
        values = layout.weights() if isinstance(layout, Flat) else {}
        for master, members in layout.contents():
            for p in filter(self._stacks.__contains__, members):
                if isinstance(layout, Flat):
                    place = Place(p, values.get(p, master[:0]), self._device, Ranks.of(layout.cut_over[p]))
                else:
                    copies = Ranks.of(self._topology.data_group(p))
                    place = Place(p, master, master.device, copies=(copies,) * (copies.size > 1))
                yield place, self._stacks[p]
