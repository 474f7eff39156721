"""A rule and a direction over groups of parameters."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, compress, filterfalse
from operator import is_
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from .. import sharding
from ..backends.choice import Backend, resolve, scalar_device
from ..backends.interface import Shards
from ..directions.direction import Direction
from ..kernels.table import capturing
from ..rules import default, published
from ..rules.rule import Rule, Weights
from ..sharding import Group, Groups, Part, Ranks
from . import loading, options, packed, spelling
from .options import BatchTarget, Options, ParamGroup
from .state import new_state, restored_state
from .stepper import Stepper
from .survey import survey
from .tracker import Tracker
from .window import Scalar, Window


def trains(parameter: Tensor) -> bool:
    """A master copy may be given its gradient by hand."""
    return parameter.requires_grad or parameter.grad is not None


class Engine(Optimizer):
    """Holds the options and the state, and takes a step once the window has its losses."""

    RULE: ClassVar[Rule] = default.RULE
    UNGUARDED: ClassVar[Rule] = published.RULE
    """The rule under `safeguard=False`."""
    DIRECTION: ClassVar[Direction]
    OWN_OPTIONS: ClassVar[tuple[str, ...]] = ("target", "fresh", "state_dtype", "backend", "process_group")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        direction_options: Mapping[str, object],
        /,
        *,
        target: float | BatchTarget = 0.0,
        safeguard: bool = True,
        fresh: bool | None = None,
        warmup_steps: int | None = None,
        max_step: float | None = None,
        weight_decay: float = 0.0,
        state_dtype: torch.dtype | str | None = None,
        backend: Backend = "auto",
        process_group: Group = None,
        **unknown: object,
    ) -> None:
        known = ["lr", *direction_options, *Options.__annotations__]
        options.refuse_unknown(self.name, spelling.unexplained(self.name, unknown), known)
        defaults = {"lr": lr, "weight_decay": weight_decay, **direction_options}
        defaults.update(safeguard=safeguard, warmup_steps=warmup_steps, max_step=max_step)
        defaults = {name: spelling.value(given) for name, given in defaults.items()}
        self.target: float | BatchTarget = spelling.value(target)
        self.fresh: bool | None = spelling.value(fresh)
        self.state_dtype: torch.dtype | None = spelling.dtype(state_dtype)
        self.backend = backend
        self.process_group = process_group
        options.check(defaults)
        options.check(vars(self), self.OWN_OPTIONS)
        self._start()
        super().__init__(params, defaults)
        options.refuse_adam_lr(self.name, max(float(group["lr"]) for group in self.param_groups))
        self.check_backend()

    def check_backend(self) -> None:
        """Name what the backend lacks before the first forward. Call it again after a move to a GPU."""
        for card in {parameter.device for parameter in self.parameters() if parameter.is_cuda}:
            resolve(self.backend, card)

    def _start(self) -> None:
        """Make what is neither saved nor copied."""
        self.window = Window()
        self.tracker = Tracker(self.name, self.RULE)
        self.stepper = Stepper(self.name, self.backend, self.DIRECTION, self.tracker)
        self._weights: Weights | None = None
        self._started_at = -1  # the tracker's `loads` when the rule last saw them
        self._unsurveyed: list[Tensor] = []
        self.stretches: dict[Tensor, list[slice]] = {}
        """Set by the adapter of a host that steps a flat parameter as several shards: where those lie."""
        self.sole_holder = False
        """Set by the adapter of a host that gives each rank's optimizer different parameters."""
        self.steps_unevenly = False
        """Set while some of the ranks may take part in a step without gradients."""

    @property
    def name(self) -> str:
        """The optimizer's name, also for a user's subclass."""
        return next(cls.__name__ for cls in type(self).__mro__ if cls.__module__.startswith("sps_triton."))

    @property
    def STATE_KEYS(self) -> tuple[str, ...]:
        return self.DIRECTION.state

    def keys_of(self, parameter: Tensor) -> tuple[str, ...]:
        """Those of `STATE_KEYS` that this parameter keeps."""
        return self.STATE_KEYS

    def trains_in(self, model: Module, has_head: bool = True) -> None:
        """A host says which module the parameters belong to."""

    def add_param_group(self, param_group: ParamGroup) -> None:
        group = {**self.defaults, **param_group}
        options.check_group(group, self.param_groups[0] if self.param_groups else group, self.defaults)
        super().add_param_group(param_group)
        # A tied weight that is listed twice must still be stepped once.
        places = {id(parameter): i for i, parameter in enumerate(param_group["params"])}.values()
        for key in {"params", "param_names"} & param_group.keys():
            param_group[key] = [param_group[key][i] for i in places]
        self.tracker.stamp(param_group)
        if self._weights is not None:  # before that, a host may yet replace them by their shards
            self._unsurveyed += param_group["params"]

    def parameters(self) -> list[Tensor]:
        """Those of all groups, in order."""
        return list(chain.from_iterable(group["params"] for group in self.param_groups))

    def _gather(self, ranks: Ranks) -> tuple[list[Tensor], Shards]:
        """The parameters that have a gradient, and this rank's shards of them."""
        shards, first = Shards(), 0
        for index, group in enumerate(self.param_groups):
            parameters = group["params"]
            gradients = [parameter.grad for parameter in parameters]
            seeds: Sequence[int] = range(first, first + len(parameters))
            first += len(parameters)
            present = [gradient is not None for gradient in gradients]
            if not all(present):
                parameters, gradients, seeds = (
                    list(compress(column, present)) for column in (parameters, gradients, seeds)
                )
            shards.x += parameters
            shards.g += gradients
            shards.group += [index] * len(seeds)
            shards.seed += seeds
        trained = shards.origin = shards.x
        shards.d, shards.v, shards.scales = self.state_of(trained)
        if sharding.all_whole(trained):
            shards.copies = [1 if self.sole_holder else ranks.size] * len(trained)
        else:
            shards.copies = [sharding.copies(parameter, ranks) for parameter in trained]
            shards.g = list(map(sharding.local_gradient, trained))
            shards.x, shards.d, shards.v = (
                list(map(sharding.local, c)) for c in (trained, shards.d, shards.v)
            )
        return trained, shards

    def state_of(self, parameters: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """d, v and the scales of each parameter, made on first use. A list is empty if those are not kept."""
        keys = self.STATE_KEYS
        if not keys:
            return [], [], []
        keys += (packed.SCALES,) * (self.state_dtype == torch.int8)
        # Hashing a tensor runs Python code, and the state is usually in this order already.
        in_order = len(parameters) == len(self.state) and all(map(is_, parameters, self.state))
        states = list(self.state.values() if in_order else map(self.state.__getitem__, parameters))
        try:
            columns = [[state[key] for state in states] for key in keys]
        except KeyError:
            for parameter, state in zip(parameters, states, strict=True):
                if keys[-1] not in state:  # a host may have loaded the others past `load_state_dict`
                    state.update(self._own_state(parameter, state))
            columns = [[state[key] for state in states] for key in keys]
        scales = columns.pop() if keys[-1] == packed.SCALES else []
        return columns[0], columns[1] if len(columns) > 1 else [], scales

    def _own_state(self, parameter: Tensor, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The values in `saved` as this optimizer keeps them, or zeros if it has none."""
        how = self.keys_of(parameter), self.state_dtype, self.stretches.get(parameter)
        return restored_state(parameter, saved, *how) if how[0][0] in saved else new_state(parameter, *how)

    def take_step(
        self,
        shards: Shards,
        ranks: Ranks,
        *,
        loss_share: float | None = None,
        grad_scale: Scalar = 1.0,
        nan_skips: bool = False,
        presumed: Mapping[int, Groups] | None = None,
        parts: Callable[[], Iterable[Part]] | None = None,
        target: Scalar | None = None,
    ) -> None:
        """Step `shards` with the window's losses, and start the next window. This is for adapters.

        Every one of `ranks` must call it, whatever it holds, and under `torch.no_grad()`.

        Args:
            loss_share: this rank's weight in the global loss, if not an equal share.
            grad_scale: the factor that the gradients carry. NaN skips the step on every rank.
            nan_skips: whether a NaN loss does so too. Otherwise it is that of a micro-batch with no labels.
            presumed: shards to check for being replicas, each with its `sharding.mesh_groups`.
            parts: gives the trained weights for their survey, if `parameters` are not the model's own.
            target: in place of the constructor's.
        """
        window, groups = self.window, self.param_groups
        from_batches = isinstance(self.target, BatchTarget)
        if from_batches and window and not window.has_targets:
            raise RuntimeError(
                f"The target is a {type(self.target).__name__}, but this step's batches came with none. "
                "Outside Trainer, Accelerate and DeepSpeed, pass each batch's: "
                "sps_triton.set_target(opt, teacher.loss(batch))."
            )
        self.tracker.follow(groups)
        device = self.scalar_device(shards)
        values = {
            "target": target if target is not None else 0.0 if from_batches else cast(float, self.target),
            "grad_scale": grad_scale,
            "loss_share": 1 / ranks.size if loss_share is None else loss_share,
            "own_targets": window.has_targets,
            "nan_skips": nan_skips,
        }
        settings = self.stepper.settings.write(groups, self.defaults, values, device)
        if shards.x:
            resolve(self.backend, shards.x[0].device)  # before the survey reads a weight
        if not capturing(device):
            self._prepare_rule(ranks, device, parts)
        self._prepare_plan(ranks)
        self.stepper.run(shards, window.losses(device), settings, ranks, presumed)
        window.clear()

    def _prepare_rule(
        self, ranks: Ranks, device: torch.device, parts: Callable[[], Iterable[Part]] | None
    ) -> None:
        """Take up the rule that the groups ask for, and survey the weights when it needs that."""
        tracker, rule = self.tracker, self.RULE if self.param_groups[0]["safeguard"] else self.UNGUARDED
        if tracker.rule is not rule:
            tracker.replace(tracker.values(), rule)
        if rule.start is None:
            return
        # All ranks must survey together, so nothing that can happen on one alone may bring it about.
        grown = not (parts or self.sole_holder) and any(map(trains, self._unsurveyed))
        if self._weights is None or grown:
            trained = filter(trains, self.parameters())
            ours = (
                part for parameter in trained for part in sharding.parts(parameter, ranks, self.sole_holder)
            )
            self._weights, self._started_at = survey(parts() if parts else ours, ranks, device), -1
            self._unsurveyed = list(filterfalse(trains, self.parameters()))
        if self._started_at != tracker.loads:
            values = tracker.values()
            found = self._weights._replace(told=self.fresh, normalised=self.DIRECTION.normalised)
            tracker.replace({**values, **rule.start(found, values)})
            self._started_at = tracker.loads

    def _prepare_plan(self, ranks: Ranks) -> None:
        """Give the stepper other passes, if the direction needs them."""

    def scalar_device(self, shards: Shards) -> torch.device:
        """Where the step size of `shards` is computed."""
        tensors = shards.x or self.parameters()
        return scalar_device(tensors[0].device) if tensors else self.tracker.buffer.device

    def state_dict(self) -> StateDict:
        """Tensors and plain values. Each group holds the optimizer's name, the format and the tracker."""
        self.tracker.record(self.param_groups)
        # As a hook, this runs before those that read the result.
        with self.register_state_dict_post_hook(lambda _, saved: self._unpack(saved), prepend=True):
            return super().state_dict()

    def _unpack(self, saved: StateDict) -> None:
        for name, parameter in loading.names(self, saved).items():
            if packed.SCALES in (state := saved["state"].get(name, ())):
                saved["state"][name] = packed.unpack(
                    state, self.keys_of(parameter), self.stretches.get(parameter)
                )

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Continue from `state_dict`, or refuse it and change nothing."""
        with loading.own_restore(self, self.tracker, self.keys_of, self._own_state):
            super().load_state_dict(state_dict)
        self.window.clear()

    def __getstate__(self) -> dict[str, Any]:
        self.tracker.record(self.param_groups)
        return {**super().__getstate__(), **{name: getattr(self, name) for name in self.OWN_OPTIONS}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        defaults = dict(state.get("defaults") or self.defaults)
        vars(self).setdefault("fresh", None)  # a pickled optimizer may be older than the argument
        super().__setstate__(state)
        self.defaults = defaults  # torch adds a flag of its own optimizers
        if "stepper" not in vars(self):
            self._start()
        self.tracker.follow(self.param_groups)
