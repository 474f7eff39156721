"""A rule and a direction over groups of parameters."""

from collections.abc import Mapping, Sequence
from itertools import chain, compress
from operator import is_
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from .. import sharding
from ..backends.choice import Backend, resolve, scalar_device
from ..backends.interface import Shards
from ..engine.options import BatchTarget, Options
from ..engine.window import Scalar, Window
from ..rules import slots
from ..sharding import Group, Ranks
from . import loading, options
from .state import new_state
from .stepper import Stepper


class Engine(Optimizer):
    """Holds the options and the state, and takes a step once the window has its losses."""

    STATE_KEYS: ClassVar[tuple[str, ...]] = ()
    OWN_OPTIONS: ClassVar[tuple[str, ...]] = ("target", "state_dtype", "backend", "process_group")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        rule_options: Mapping[str, Any],
        /,
        *,
        target: float | BatchTarget = 0.0,
        safeguard: bool = True,
        warmup_steps: int | None = None,
        max_step: float | None = None,
        weight_decay: float = 0.0,
        state_dtype: torch.dtype | None = None,
        backend: Backend = "auto",
        process_group: Group = None,
        **unknown: Any,
    ) -> None:
        options.refuse_unknown(self.name, unknown, ["lr", *rule_options, *Options.__annotations__])
        if warmup_steps is None:
            warmup_steps = 5 if safeguard else 0
        defaults = {"lr": lr, "weight_decay": weight_decay, **rule_options}
        defaults.update(safeguard=safeguard, warmup_steps=warmup_steps, max_step=max_step)
        self.target = target
        self.state_dtype = state_dtype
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
        self.stepper = Stepper(self.name, self.backend)
        self.tracker = self.stepper.tracker
        self.sole_holder = False
        """Set by the adapter of a host that gives each rank's optimizer different parameters."""

    @property
    def name(self) -> str:
        """The rule's name, also for a user's subclass."""
        return next(cls.__name__ for cls in type(self).__mro__ if cls.__module__.startswith("sps_triton."))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        group = {**self.defaults, **param_group}
        options.check_group(group, self.param_groups[0] if self.param_groups else group, self.defaults)
        super().add_param_group(param_group)
        # A tied weight that is listed twice must still be stepped once.
        places = {id(parameter): i for i, parameter in enumerate(param_group["params"])}.values()
        for key in {"params", "param_names"} & param_group.keys():
            param_group[key] = [param_group[key][i] for i in places]
        self.tracker.stamp(param_group)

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
        trained = shards.x
        shards.d, shards.v = self.state_of(trained)
        if sharding.all_whole(trained):
            shards.copies = [1 if self.sole_holder else ranks.size] * len(trained)
        else:
            shards.copies = [sharding.copies(parameter, ranks) for parameter in trained]
            shards.g = list(map(sharding.local_gradient, trained))
            shards.x, shards.d, shards.v = (
                list(map(sharding.local, c)) for c in (trained, shards.d, shards.v)
            )
        return trained, shards

    def state_of(self, parameters: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """d and v of each parameter, made on first use. A list is empty if the rule does not keep it."""
        keys = self.STATE_KEYS
        if not keys:
            return [], []
        # Hashing a tensor runs Python code, and the state is usually in this order already.
        in_order = len(parameters) == len(self.state) and all(map(is_, parameters, self.state))
        states = list(self.state.values() if in_order else map(self.state.__getitem__, parameters))
        if not all(states):
            for parameter, state in zip(parameters, states, strict=True):
                state.update(state or new_state(parameter, keys, self.state_dtype))
        columns = [[state[key] for state in states] for key in keys]
        return columns[0], columns[1] if len(keys) > 1 else []

    def take_step(
        self,
        shards: Shards,
        ranks: Ranks,
        *,
        groups: Sequence[dict[str, Any]] | None = None,
        loss_share: float | None = None,
        grad_scale: Scalar = 1.0,
        presumed: Mapping[int, Any] | None = None,
        rule: Mapping[int, Scalar] | None = None,
    ) -> None:
        """Step `shards` with the window's losses, and start the next window. This is for adapters.

        Every one of `ranks` must call it, whatever it holds, and under `torch.no_grad()`.

        Args:
            groups: what `shards.group` counts in, if not `param_groups`.
            loss_share: this rank's weight in the global loss, if not an equal share.
            grad_scale: the factor that the gradients carry. NaN skips the step on every rank.
            presumed: shards to check for being replicas, each with its `sharding.mesh_groups`.
            rule: a subclass's own values for slots of the settings.
        """
        window, groups = self.window, groups or self.param_groups
        from_batches = isinstance(self.target, BatchTarget)
        if from_batches and window and not window.has_targets:
            raise RuntimeError(
                f"The target is a {type(self.target).__name__}, but this step's batches came with none. "
                "Outside Trainer, Accelerate and DeepSpeed, pass each batch's: "
                "sps_triton.set_target(opt, teacher.loss(batch))."
            )
        self.tracker.follow(groups)
        device = self.scalar_device(shards)
        values: dict[int, Any] = {
            slots.TARGET: 0.0 if from_batches else self.target,
            slots.GRAD_SCALE: grad_scale,
            slots.LOSS_SHARE: 1 / ranks.size if loss_share is None else loss_share,
            slots.OWN_TARGETS: window.has_targets,
            **(rule or {}),
        }
        settings = self.stepper.settings.write(groups, self.defaults, values, device)
        self.stepper.run(shards, window.losses(device), settings, ranks, presumed)
        window.clear()

    def scalar_device(self, shards: Shards) -> torch.device:
        """Where the step size of `shards` is computed."""
        tensors = shards.x or self.parameters()
        return scalar_device(tensors[0].device) if tensors else self.tracker.buffer.device

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values. Each group holds the rule's name, the format and the tracker."""
        self.tracker.record(self.param_groups)
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from `state_dict`, or refuse it and change nothing."""
        with loading.own_restore(self):
            super().load_state_dict(state_dict)
        self.window.clear()

    def __getstate__(self) -> dict[str, Any]:
        self.tracker.record(self.param_groups)
        return {**super().__getstate__(), **{name: getattr(self, name) for name in self.OWN_OPTIONS}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        defaults = dict(state.get("defaults") or self.defaults)
        super().__setstate__(state)
        self.defaults = defaults  # torch adds a flag of its own optimizers
        if "stepper" not in vars(self):
            self._start()
        self.tracker.follow(self.param_groups)
