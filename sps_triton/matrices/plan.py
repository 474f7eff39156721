"""The passes of a step in which the matrices take Muon's direction, and the other weights Adam's."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from operator import is_

import torch
from torch import Tensor

from ..backends.choice import Backend
from ..backends.interface import Shards
from ..backends.plan import Plan
from ..directions import adam, muon, sgd
from ..formulas.records import Move, Settings
from ..sharding import Place
from . import polar
from .crew import Crew, Transfer
from .roles import Stack

_SIZE, _CLIP = map(Move._fields.index, ("size", "clip"))
_GRAD_SCALE = Settings._fields.index("grad_scale")
# For matrices in one flat tensor with other weights, whose second moment shares their scales.
_BESIDE_ADAM = replace(muon.DIRECTION, state=adam.DIRECTION.state)


class _Leg:
    """Has the fused passes write a transfer's pieces from the momentum, and then step the weights by them."""

    def __init__(self, transfer: Transfer, backend: Backend, lean: bool) -> None:
        self.transfer, self._lean = transfer, lean
        self.members: list[int] = []
        self.pieces: list[Tensor] = []
        self.momentum = Plan(backend, muon.DIRECTION if lean else _BESIDE_ADAM)
        self.weights = Plan(backend, sgd.DIRECTION)

    def for_momentum(self, shards: Shards) -> Shards:
        chosen = shards.select(self.members)
        return replace(chosen, x=self.pieces, v=[] if self._lean else chosen.v)

    def for_weights(self, shards: Shards) -> Shards:
        return replace(shards.select(self.members), g=self.pieces, d=[], v=[], scales=[])


class MatrixPlan:
    """Stands in for a `Plan`. All ranks that hold a part of the matrices must make it together."""

    def __init__(self, backend: Backend, matrices: Iterable[tuple[Place, Stack]], lean: bool) -> None:
        self.gain = 1.0
        """The matrices' step size over that of the other weights."""
        self._backend, self._plan = backend, Plan(backend, adam.DIRECTION)
        alike = defaultdict(list)
        for place, stack in matrices:
            dtype = polar.precision(stack.side, place.values.dtype)
            alike[dtype, place.cut, place.copies, place.device, place.values.device].append((place, stack))
        self._rounds = [
            ([_Leg(transfer, backend, lean) for transfer in transfers], batches)
            for (dtype, *_), members in alike.items()
            for transfers, batches in Crew(members, dtype).rounds
        ]
        self._legs = [leg for legs, _ in self._rounds for leg in legs]
        self._origins: list[Tensor] = []
        self._others: list[int] = []

    def _deal(self, origins: list[Tensor]) -> None:
        """A matrix that has no gradient is in no pass, and what is made of its piece is not used."""
        left = {parameter: i for i, parameter in enumerate(origins)}
        for leg in self._legs:
            present = {p: piece for p, piece in leg.transfer.pieces.items() if p in left}
            leg.members, leg.pieces = list(map(left.pop, present)), list(present.values())
        self._origins, self._others = origins, list(left.values())

    def reduce(self, shards: Shards, settings: Tensor, tracker: Tensor, exact: bool) -> Tensor:
        if len(shards.origin) != len(self._origins) or not all(map(is_, shards.origin, self._origins)):
            self._deal(shards.origin)
        partials = [self._plan.reduce(shards.select(self._others), settings, tracker, exact)]
        for leg in self._legs:
            partials.append(leg.momentum.reduce(leg.for_momentum(shards), settings, tracker, exact))
            leg.weights.take(leg.for_weights(shards))
        return torch.cat(partials)

    def _orthogonalise(self, values: Tensor, stack: Stack) -> None:
        depth, rows, columns, turns = stack
        runs = values.view(-1, turns, depth, rows * columns // turns).transpose(1, 2)
        batch = runs.contiguous().view(-1, rows, columns)  # a copy, if the matrices take turns
        with torch.autocast(batch.device.type, enabled=False):
            polar.orthogonalise(batch, muon.ELEMENT * math.sqrt(max(rows, columns)), self._backend)
        if turns > 1:
            runs.copy_(batch.view(runs.shape))

    def update(self, shards: Shards, settings: Tensor, tracker: Tensor) -> None:
        self._plan.update(shards.select(self._others), settings, tracker)
        # An orthogonalised matrix is past the loss scale and the clipping.
        unscaled, move = settings.clone(), tracker.clone()
        unscaled[_GRAD_SCALE].fill_(1.0)
        move[_CLIP].fill_(1.0)
        move[_SIZE].mul_(self.gain)
        for legs, batches in self._rounds:
            for leg in legs:
                leg.momentum.update(leg.for_momentum(shards), settings, tracker)
                leg.transfer.to_owners()
            for values, stack in batches:
                self._orthogonalise(values, stack)
            for leg in legs:
                leg.transfer.from_owners()
                leg.weights.update(leg.for_weights(shards), unscaled, move)
