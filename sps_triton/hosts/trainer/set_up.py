"""Keeps the Trainer from refusing our optimizer under FSDP, and from replacing it under DeepSpeed."""

import warnings
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.nn import Module

from ...engine.options import refuse_adam_lr
from ...optim import PolyakOptimizer, find_optimizer
from ..registry import Original, shadowed
from . import batches, by_name, deepspeed, groups, reports
from .host import TRAINER, WHERE, Trainer
from .schedule import SMALLEST_MULTIPLIER, as_multipliers, multiplier

INSIDES = TRAINER.uses(
    "Trainer", "_created_lr_scheduler", "callback_handler", why="Whose the scheduler is, and who logs first."
)
_WHY = "Our optimizer is let in under FSDP, follows the parameters there, and stays under DeepSpeed."
KEPT = TRAINER.replaces("Trainer", "is_fsdp_enabled", "create_optimizer", why=_WHY)
_ADAMS_ARGUMENTS = ("learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon")

_chosen: tuple[type[PolyakOptimizer], dict[str, Any]] | None = None


def use_optimizer(kind: type[PolyakOptimizer] | None, /, **options: Any) -> None:
    """Make each Trainer created from now on train with `kind(parameters, **options)`. None undoes it."""
    global _chosen
    _chosen = None if kind is None else (kind, options)


def _is_our_class(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, PolyakOptimizer)


def _factory(trainer: Trainer) -> by_name.Factory | None:
    factory = getattr(trainer, "optimizer_cls_and_kwargs", None)
    if factory is None and trainer.optimizer is None:
        return by_name.chosen(trainer.args)
    return factory if factory and _is_our_class(factory[0]) else None


@TRAINER.patch(f"{WHERE}._validate_args", why="It refuses `optimizers=` under FSDP.")
def _validate_args(original: Original[None], trainer: Trainer, *args: object, **kwargs: object) -> None:
    if _chosen is not None:
        if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
            raise ValueError(
                f"The launcher was asked for {_chosen[0].__name__}, but the script gives its Trainer an "
                "optimizer of its own: remove optimizers= or optimizer_cls_and_kwargs= there, or --optimizer."
            )
        trainer.optimizer_cls_and_kwargs = _chosen
    given: Any = trainer.optimizer
    if _is_our_class(given):
        raise TypeError(f"optimizers= takes an instance: write ({given.__name__}(model.parameters()), None).")
    if (optimizer := find_optimizer(trainer)) is None and _factory(trainer) is None:
        return original(trainer, *args, **kwargs)
    TRAINER.require()
    KEPT.require(trainer)
    if optimizer is not None:  # `evaluate` may shard the model before `train` is called
        groups.follow_embeddings(optimizer, trainer.model)
        vars(trainer)["_polyak_names"] = groups.names(trainer.model)
    with shadowed(trainer, is_fsdp_enabled=False):
        return original(trainer, *args, **kwargs)


@TRAINER.patch(f"{WHERE}._inner_training_loop", why="The data loader must know of the optimizer's `Column`.")
def _training_loop(original: Original[object], trainer: Trainer, *args: object, **kwargs: object) -> object:
    deepspeed.start_afresh(trainer)
    if trainer.optimizer is None and (factory := _factory(trainer)):
        trainer.optimizer = groups.build(trainer, *factory)
    with shadowed(trainer, compute_loss=partial(batches.compute_loss, trainer.compute_loss, trainer)):
        return original(trainer, *args, **kwargs)


@TRAINER.patch(f"{WHERE}._prepare_for_training", why="Ours must outlast the wrapping of the model.")
def _prepare(original: Original[object], trainer: Trainer, *args: object, **kwargs: object) -> object:
    if deepspeed.our_options(trainer) is not None:
        deepspeed.HOST.require()
    with ExitStack() as stack:
        if (optimizer := find_optimizer(trainer)) is not None:
            if optimizer is trainer.optimizer:
                _check_peak(optimizer)
                groups.fit(trainer, optimizer, vars(trainer).pop("_polyak_names", {}))
            optimizer.window.clear()  # auto_find_batch_size starts again after a failed backward
            if trainer.is_deepspeed_enabled:
                stack.enter_context(deepspeed.keeping(trainer, optimizer))
            elif trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version == 1:
                follow = partial(_follow, trainer.create_optimizer, optimizer, groups.names(trainer.model))
                stack.enter_context(shadowed(trainer, create_optimizer=follow))
        result = original(trainer, *args, **kwargs)
    if optimizer not in (None, training := find_optimizer(trainer)):
        raise RuntimeError(
            f"{type(trainer).__name__} replaced {type(optimizer).__name__} by an optimizer of its own: let "
            "its create_optimizer keep self.optimizer when that is set."
        )
    if training is not None:
        TRAINER.require()
        INSIDES.require(trainer)
        reports.add_figures(trainer)
        _name_the_unused(trainer.args, training)
    return result


def _follow(create: Original[object], ours: PolyakOptimizer, names: groups.Names, wrapped: Module) -> object:
    groups.follow_names(ours, names, wrapped)
    return create(wrapped)


def _check_peak(optimizer: PolyakOptimizer) -> None:
    peak = max(float(g.get("max_lr", g.get("initial_lr", g["lr"]))) for g in optimizer.param_groups)
    refuse_adam_lr(optimizer.name, peak, "the scheduler's peak lr")


def _name_the_unused(args: Any, optimizer: PolyakOptimizer) -> None:
    """Those of AdamW's arguments that the user has set."""
    unused = [name for name in _ADAMS_ARGUMENTS if getattr(args, name) != getattr(type(args), name, None)]
    rate, rates = args.learning_rate, args.lr_scheduler_kwargs or {}
    sets_a_floor = not multiplier(rate) and as_multipliers(rates, rate, 1.0) != rates
    if "learning_rate" in unused and (sets_a_floor or rate == optimizer.defaults["lr"]):
        unused.remove("learning_rate")
    if not (unused and args.should_log):
        return
    advice = "Its own betas and eps go into optim_args, or to its constructor."
    if "learning_rate" in unused:
        advice = f"It chooses the step size, which a rate of {SMALLEST_MULTIPLIER} or more multiplies."
        if multiplier(rate):
            advice = f"It was made with lr={float(optimizer.defaults['lr']):g}: give it lr={rate:g} instead."
    warnings.warn(
        f"{optimizer.name} does not use {', '.join(unused)} of {type(args).__name__}. {advice}", stacklevel=1
    )
