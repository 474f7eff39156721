"""Keeps the Trainer from refusing our optimizer under FSDP, and from replacing it under DeepSpeed."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from ...engine.options import refuse_adam_lr
from ...optim import PolyakOptimizer, find_optimizer
from ..patching import shadowed
from . import batches, deepspeed, groups
from .host import HOST, TRAINER
from .schedule import as_multipliers

_ADAMS_ARGUMENTS = ("learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon")

_chosen: tuple[type[PolyakOptimizer], dict[str, Any]] | None = None


def use_optimizer(kind: type[PolyakOptimizer] | None, /, **options: Any) -> None:
    """Make each Trainer created from now on train with `kind(parameters, **options)`. None undoes it."""
    global _chosen
    _chosen = None if kind is None else (kind, options)


def _is_our_class(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, PolyakOptimizer)


def _factory(trainer: Any) -> tuple[Callable[..., PolyakOptimizer], dict[str, Any]] | None:
    factory = getattr(trainer, "optimizer_cls_and_kwargs", None)
    return factory if factory and _is_our_class(factory[0]) else None


def validate_args(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    if _chosen is not None:
        if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
            raise ValueError(
                f"The launcher was asked for {_chosen[0].__name__}, but the script gives its Trainer an "
                "optimizer of its own: remove optimizers= or optimizer_cls_and_kwargs= there, or --optimizer."
            )
        trainer.optimizer_cls_and_kwargs = _chosen
    if _is_our_class(kind := trainer.optimizer):
        raise TypeError(f"optimizers= takes an instance: write ({kind.__name__}(model.parameters()), None).")
    if find_optimizer(trainer) is None and _factory(trainer) is None:
        return original(trainer, *args, **kwargs)
    HOST.require(trainer, "is_fsdp_enabled", "is_deepspeed_enabled")
    # The Trainer refuses optimizers= under FSDP because wrapping replaces the parameters. Ours follows them.
    with shadowed(trainer, is_fsdp_enabled=False):
        return original(trainer, *args, **kwargs)


def training_loop(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Make the optimizer before the data loader, which must know of its `Column`."""
    deepspeed.start_afresh(trainer)
    if trainer.optimizer is None and (factory := _factory(trainer)):
        options = {"params": [p for p in trainer.model.parameters() if p.requires_grad], **factory[1]}
        trainer.optimizer = factory[0](**options)
    with batches.giving_targets(trainer):
        return original(trainer, *args, **kwargs)


def prepare_for_training(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    optimizer = find_optimizer(trainer)
    if optimizer is None:
        if deepspeed.our_options(trainer) is not None:
            HOST.require()
        return original(trainer, *args, **kwargs)
    TRAINER.require()
    HOST.require(trainer, "_created_lr_scheduler")
    optimizer.window.clear()  # auto_find_batch_size starts again after a failed backward
    if optimizer is trainer.optimizer:
        _fit(trainer, optimizer)
    with deepspeed.keeping(trainer, optimizer) if trainer.is_deepspeed_enabled else nullcontext():
        result = original(trainer, *args, **kwargs)
    if find_optimizer(trainer) is not optimizer:
        raise RuntimeError(
            f"{type(trainer).__name__} replaced {optimizer.name} by an optimizer of its own: let its "
            "create_optimizer keep self.optimizer when that is set."
        )
    _follow_fsdp1(trainer, trainer.model)  # a subclass's create_optimizer need not call the stock one
    return result


def _fit(trainer: Any, optimizer: PolyakOptimizer) -> None:
    args, model = trainer.args, trainer.model
    peak = max(float(g.get("max_lr", g.get("initial_lr", g["lr"]))) for g in optimizer.param_groups)
    refuse_adam_lr(optimizer.name, peak, "the scheduler's peak lr")
    changed = [name for name in _ADAMS_ARGUMENTS if getattr(args, name) != getattr(type(args), name, None)]
    rates = args.lr_scheduler_kwargs or {}
    if "learning_rate" in changed and as_multipliers(rates, args.learning_rate, 1.0) != rates:
        changed.remove("learning_rate")  # the schedule's floor is a fraction of it
    if changed and args.should_log:
        warnings.warn(
            f"{optimizer.name} chooses its own step size and does not use {', '.join(changed)} of "
            f"{type(args).__name__}. The schedule and weight_decay still apply. Nothing needs to change.",
            stacklevel=1,
        )
    groups.follow_embeddings(optimizer, model)
    groups.follow_adapters(optimizer, model)
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        groups.drop_frozen(optimizer, keep_empty_groups=trainer.lr_scheduler is not None)
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version == 1:
        names = groups.names(optimizer, model)
        trainer._polyak_names = names, all(p in names for p in model.parameters() if p.requires_grad)
    groups.apply_weight_decay(trainer, optimizer, model)


def create_optimizer(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Under FSDP1 the Trainer calls this with the wrapped model."""
    if args:
        _follow_fsdp1(trainer, args[0])
    return original(trainer, *args, **kwargs)


def _follow_fsdp1(trainer: Any, wrapped: Any) -> None:
    if (before := vars(trainer).pop("_polyak_names", None)) and (optimizer := find_optimizer(trainer)):
        groups.follow_fsdp1(optimizer, before[0], wrapped, before[1])
