"""SPSMuon: the default step size, on Muon's direction (Jordan et al., 2024)."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import is_
from typing import Unpack

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim.optimizer import ParamsT

from .. import sharding
from ..directions import adam
from ..directions import muon as direction
from ..engine import packed
from ..engine.engine import trains
from ..engine.options import Options, ParamGroup
from ..matrices.plan import MatrixPlan
from ..matrices.roles import Role, Stack, by_shape, roles
from ..rules import muon as rule
from ..sharding import Place, Ranks
from .base import PolyakOptimizer


class SPSMuon(PolyakOptimizer):
    """Hidden matrices take their orthogonalised momentum, and all other weights `SPSAdam`'s direction.

    Args:
        params: the model, or its parameters or groups of them.
        model: tells matrices from embeddings and heads, if `params` is not the model. A host supplies it.
        muon: for each group, True makes all its matrices take Muon's direction, and False none.
        momentum: of the matrices.
        betas: those of `SPSAdam`, for the other weights.
        eps: likewise. The rest are those of `PolyakOptimizer`.
    """

    RULE, DIRECTION = rule.RULE, direction.DIRECTION
    OWN_OPTIONS = (*PolyakOptimizer.OWN_OPTIONS, "models")

    def __init__(
        self,
        params: Module | ParamsT,
        lr: float | Tensor = 1.0,
        *,
        model: Module | None = None,
        muon: bool | None = None,
        momentum: float = 0.9,
        betas: tuple[float, float] = (0.8, 0.95),
        eps: float = 1e-8,
        **options: Unpack[Options],
    ) -> None:
        if isinstance(params, Module):
            model = params
            params = model.parameters()
        if not isinstance(model, Module | None):
            raise TypeError(
                f"model= takes the torch.nn.Module that is trained, not a {type(model).__name__}."
            )
        self.models: dict[Module, bool] = {}
        """Each with whether it ends in a head."""
        own = {"muon": muon, "momentum": momentum, "betas": betas, "eps": eps}
        super().__init__(params, lr, own, **options)
        if model is not None:
            self.trains_in(model)

    def _start(self) -> None:
        super()._start()
        self._roles: dict[Tensor, Role] = {}
        self._lean: dict[Tensor, bool] = {}
        self._flags: list[bool | None] = []
        self._planned: list[object] = []
        self._host_places: Callable[[], Iterable[tuple[Place, Stack]]] | None = None

    def add_param_group(self, param_group: ParamGroup) -> None:
        direction.read({**self.defaults, **param_group})
        if not param_group.get("safeguard", self.defaults["safeguard"]):
            raise ValueError(
                "safeguard=False runs a published rule, and there is none for SPSMuon: remove it."
            )
        super().add_param_group(param_group)

    def trains_in(self, model: Module, has_head: bool = True) -> None:
        if not has_head:  # only a host knows that the model is a pipeline's stage
            self.models, self._roles = {}, {}
        self.models.setdefault(model, has_head)

    def _look(self) -> None:
        """As late as possible: a host may replace the weights, and the old ones must then be freed."""
        for model, has_head in self.models.items():
            sharding.reshard(model)
            self._roles = roles(model, has_head) | self._roles

    def stack_of(self, parameter: Tensor, group: ParamGroup) -> Stack | None:
        """The matrices that one of the model's parameters makes, if it takes Muon's direction."""
        if group["muon"] is False or len(shape := sharding.whole_shape(parameter)) < 2:
            return None
        if parameter not in self._roles:
            if not (self.models or group["muon"]):
                raise ValueError(
                    "SPSMuon needs the model to tell hidden matrices from embeddings and heads: write "
                    'SPSMuon(model), or SPSMuon(groups, model=model), or set "muon" in each group.'
                )
            self._look()
        stack, hidden = self._roles.setdefault(parameter, Role(by_shape(shape), hidden=False))
        return stack if hidden or group["muon"] else None

    def spread_by_host(
        self, places: Callable[[], Iterable[tuple[Place, Stack]]], lean: dict[Tensor, bool]
    ) -> None:
        """For a host that steps master copies. `lean` says of each whether it holds matrices alone."""
        self._host_places, self._lean = places, lean

    @property
    def STATE_KEYS(self) -> tuple[str, ...]:
        return adam.DIRECTION.state

    def keys_of(self, parameter: Tensor) -> tuple[str, ...]:
        if parameter not in self._lean:
            for group in self.param_groups:
                # FSDP1 can save only a state whose parameters all have the same keys.
                self._lean |= {
                    p: bool(self.stack_of(p, group)) and not sharding.is_split(p) for p in group["params"]
                }
        return self.DIRECTION.state if self._lean[parameter] else self.STATE_KEYS

    def state_of(self, parameters: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """A matrix has no v, so its d stands in that place too."""
        flags = [group["muon"] for group in self.param_groups]
        if flags != self._flags and self._host_places is None:
            self._flags, self._lean = flags, {}
        d: list[Tensor] = []
        v: list[Tensor] = []
        scales: list[Tensor] = []
        more = (packed.SCALES,) * (self.state_dtype == torch.int8)
        for parameter in parameters:
            state, keys = self.state[parameter], self.keys_of(parameter)
            if (self.STATE_KEYS[1] in state) != (len(keys) > 1):  # it is new, or has changed its direction
                for key in (*self.STATE_KEYS, packed.SCALES):
                    state.pop(key, None)
            if (*keys, *more)[-1] not in state:
                state.update(self._own_state(parameter, state))
            d.append(state[keys[0]])
            v.append(state[keys[-1]])
            scales += map(state.__getitem__, more)
        return d, v, scales

    def _own_places(self, ranks: Ranks) -> Iterator[tuple[Place, Stack]]:
        for group in self.param_groups:
            for parameter in filter(trains, group["params"]):
                if len(sharding.whole_shapes(parameter)) > 1 and group["muon"] is not False:
                    raise ValueError(
                        "SPSMuon does not run with FSDP's use_orig_params=False, which joins matrices and "
                        "other weights in one parameter: set it to True, or use FSDP2."
                    )
                if stack := self.stack_of(parameter, group):
                    yield sharding.place(parameter, ranks), stack

    def _prepare_plan(self, ranks: Ranks) -> None:
        """All ranks must plan together, so nothing that can happen on one alone may bring it about."""
        alone = self.sole_holder or self.steps_unevenly
        basis: list[object] = [alone, ranks.group, ranks.size > 1]
        for group in self.param_groups if self._host_places is None else ():
            basis += group["muon"], *filter(trains, group["params"])
            basis += (each for p in group["params"][:1] for each in (p.dtype, p.get_device()))
        same = len(basis) == len(self._planned) and all(map(is_, basis, self._planned))
        if not (same and isinstance(plan := self.stepper.plan, MatrixPlan)):
            places = (
                self._host_places() if self._host_places else self._own_places(Ranks() if alone else ranks)
            )
            stepped = self._lean if self._host_places else self.parameters()  # ZeRO 3 empties the groups
            lean = any(len(self.keys_of(parameter)) == 1 for parameter in stepped)
            plan = self.stepper.plan = MatrixPlan(self.backend, places, lean)
            self._planned = basis
        plan.gain = self.tracker.idle["gain"]
