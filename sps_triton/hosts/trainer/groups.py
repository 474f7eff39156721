"""Gives our optimizer the parameters and groups that the Trainer trains."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Embedding, Module

from ...optim import PolyakOptimizer
from ...sharding import reshard
from ...targets.vocabulary import transformers_model
from ..registry import shadowed
from .host import Trainer
from .schedule import multiplier

type Group = dict[str, Any]
type Names = dict[Tensor, str]

_WRAPPERS = {"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"}


def build(trainer: Trainer, kind: type, options: Group) -> PolyakOptimizer:
    """Make the optimizer of `optimizer_cls_and_kwargs` as the Trainer would have made its own."""
    theirs = _hosts_groups(trainer)
    # In the model's order, and with equal groups joined, as saved states have them.
    parameters = [p for p in dict.fromkeys([*trainer.model.parameters(), *theirs]) if p in theirs]
    peak = multiplier(trainer.args.learning_rate) or 1.0
    optimizer: PolyakOptimizer = kind(**{"params": parameters, "lr": peak, **options})
    if "params" in options:
        return optimizer
    rates, base = {group["lr"] for group in theirs.values()}, trainer.args.learning_rate
    base, own = base if base in rates else max(rates), optimizer.defaults

    def options_of(parameter: Tensor) -> Group:
        rate, decay = theirs[parameter]["lr"], theirs[parameter].get("weight_decay", 0.0)
        ratio = {} if rate == base else {"lr": float(own["lr"]) * rate / base}
        return {"weight_decay": own["weight_decay"] or decay, **ratio}

    _split(optimizer, options_of)
    return optimizer


def fit(trainer: Trainer, optimizer: PolyakOptimizer, old_names: Names) -> None:
    """Let the optimizer follow what has been done to the model since it was made."""
    model, args = trainer.model, trainer.args
    old_names = names(model) | old_names
    theirs = _hosts_groups(trainer)
    follow_names(optimizer, old_names, model)
    follow_embeddings(optimizer, model)
    _follow_adapters(optimizer, model)
    held, present = set(optimizer.parameters()), names(model)
    if missing := [p for p in theirs if p not in held]:
        # Those of a loss, which `model.parameters()` could not give. No wrapper averages them over ranks.
        if present.keys().isdisjoint(missing) and len(optimizer.param_groups) == args.world_size == 1:
            _replace(optimizer.param_groups[0], [*optimizer.parameters(), *missing])
        else:
            listed = [present.get(p, f"one of shape {tuple(p.shape)} outside the model") for p in missing]
            warnings.warn(
                f"{optimizer.name} does not hold {len(listed)} parameters that the Trainer's own optimizer "
                f"would train, such as {', '.join(listed[:3])}: give them to it, or freeze them.",
                stacklevel=1,
            )
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:  # these expect state for each parameter
        for group in (kept := optimizer.param_groups):
            group.update(_kept(group, lambda parameter: parameter.requires_grad))
        kept[:] = [group for group in kept if group["params"] or trainer.lr_scheduler is not None]
    own_decay = any(group["weight_decay"] for group in [optimizer.defaults, *optimizer.param_groups])
    if args.weight_decay and not own_decay:
        if trainer.lr_scheduler is not None and not trainer._created_lr_scheduler:
            raise ValueError(
                f"weight_decay={args.weight_decay} in TrainingArguments needs new parameter groups, which "
                f"the scheduler in optimizers= would not know: pass weight_decay to {optimizer.name}."
            )
        wanted = set(trainer.get_decay_parameter_names(model))
        decays = {p: group.get("weight_decay", 0.0) for p, group in theirs.items()}
        decays |= {p: args.weight_decay * (name in wanted) for name, p in model.named_parameters()}
        _split(optimizer, lambda parameter: {"weight_decay": decays.get(parameter, 0.0)})


def _hosts_groups(trainer: Trainer) -> dict[Tensor, Group]:
    """Each parameter's group in the Trainer's own optimizer, which takes no memory before its first step."""
    reshard(trainer.model)
    unset = dict.fromkeys(["optimizer", "optimizer_cls_and_kwargs", "lr_scheduler"])
    with shadowed(trainer, **unset), shadowed(trainer.args, optim="adamw_torch", optim_args=None):
        trainer.create_optimizer()
        return {p: group for group in getattr(trainer.optimizer, "param_groups", ()) for p in group["params"]}


def _split(optimizer: PolyakOptimizer, options_of: Callable[[Tensor], Group]) -> None:
    """Give each parameter its options, in as few new groups as that takes, with the largest values first."""
    wanted = {parameter: tuple(options_of(parameter).items()) for parameter in optimizer.parameters()}
    parts = [
        {**_kept(group, {p for p in group["params"] if wanted[p] == options}.__contains__), **dict(options)}
        for options in sorted(set(wanted.values()), reverse=True)
        for group in optimizer.param_groups
    ]
    optimizer.param_groups[:] = [group for group in parts if group["params"]]


def _trainable(model: Module) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _kept(group: Group, keep: Callable[[Tensor], bool]) -> Group:
    places = [i for i, parameter in enumerate(group["params"]) if keep(parameter)]
    columns = {"params", "param_names"} & group.keys()
    return group | {key: [group[key][i] for i in places] for key in columns}


def _replace(group: Group, parameters: list[Tensor]) -> None:
    group["params"] = parameters
    group.pop("param_names", None)


def _row_shape(parameter: Tensor) -> tuple[int, ...]:
    shape = getattr(parameter, "ds_shape", parameter.shape)
    return (len(shape), *shape[1:])


def follow_embeddings(optimizer: PolyakOptimizer, model: Module) -> None:
    """Take up the layers that were replaced when tokens were added, as by TRL's `chat_template_path`."""
    held, present = set(optimizer.parameters()), set(model.parameters())
    inner = transformers_model(model)
    if inner is None or held <= present or held.isdisjoint(present):
        return
    layers = [inner.get_output_embeddings(), *(m for m in inner.modules() if isinstance(m, Embedding))]
    ends = {p for layer in layers if isinstance(layer, Module) for p in layer.parameters()}
    new = [p for p in model.parameters() if p in ends and p not in held]
    for group in optimizer.param_groups:
        for i, old in enumerate(group["params"]):
            like = [k for k, p in enumerate(new) if _row_shape(p) == _row_shape(old)]
            if like and old not in present:
                group["params"][i] = new.pop(like[0])
                optimizer.state.pop(old, None)


def _follow_adapters(optimizer: PolyakOptimizer, model: Module) -> None:
    """Take up the adapters that a trainer's `peft_config` added after the optimizer was made."""
    held, known = set(optimizer.parameters()), set(getattr(model, "peft_config", None) or ())
    # With LoRA's `bias`, some of the weights from before go on training beside the adapters.
    adapters = [p for name, p in model.named_parameters() if p.requires_grad and known & set(name.split("."))]
    if not held.isdisjoint(adapters or _trainable(model)):
        return
    if held.isdisjoint(model.parameters()) or len(optimizer.param_groups) > 1:
        raise ValueError(
            f"{optimizer.name} holds none of the {'adapters' if adapters else 'parameters'} that this "
            "Trainer's model trains: make it from model.parameters() after the last change to the model."
        )
    _replace(optimizer.param_groups[0], _trainable(model))


def names(model: Module) -> Names:
    return {
        p: ".".join(n for n in name.split(".") if n not in _WRAPPERS) for name, p in model.named_parameters()
    }


def follow_names(optimizer: PolyakOptimizer, old_names: Names, model: Module) -> None:
    """Point the groups at the parameters that have taken the names of theirs, as when FSDP wraps a model."""
    present = names(model)
    new = {name: parameter for parameter, name in present.items()}
    gone = [p for p in optimizer.parameters() if p in old_names and p not in present]
    if any(name.endswith("_flat_param") for name in new) and any(old_names[p] not in new for p in gone):
        holds_all = {p for p in old_names if p.requires_grad} <= {*gone, *present}
        if len(optimizer.param_groups) > 1 or not holds_all:
            raise ValueError(
                "FSDP has flattened the parameters, so the optimizer's groups cannot be kept: set "
                "use_orig_params to true, or give the optimizer all of model.parameters() as one group, and "
                "any weight_decay itself."
            )
        _replace(optimizer.param_groups[0], _trainable(model))
    successors = {p: new[old_names[p]] for p in gone if old_names[p] in new}
    for group in optimizer.param_groups:
        group["params"] = [successors.get(p, p) for p in group["params"]]
    for parameter in successors:
        optimizer.state.pop(parameter, None)
