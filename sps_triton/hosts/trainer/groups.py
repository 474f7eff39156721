"""Fits the parameter groups that the user made to the model that the Trainer trains."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Embedding, Module

from ...optim import PolyakOptimizer
from ...targets.vocabulary import transformers_model

_WRAPPERS = ("_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "_orig_mod.")


def _unwrapped(name: str) -> str:
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name


def _trainable(model: Module) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _kept(group: dict[str, Any], keep: Callable[[Tensor], bool]) -> dict[str, Any]:
    places = [i for i, parameter in enumerate(group["params"]) if keep(parameter)]
    return {
        **group,
        **{key: [group[key][i] for i in places] for key in {"params", "param_names"} & set(group)},
    }


def _replace(group: dict[str, Any], parameters: list[Tensor]) -> None:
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


def follow_adapters(optimizer: PolyakOptimizer, model: Module) -> None:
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


def drop_frozen(optimizer: PolyakOptimizer, keep_empty_groups: bool) -> None:
    """Sharding hosts expect state for each parameter, and the Trainer's own optimizer has no frozen ones."""
    for group in optimizer.param_groups:
        group.update(_kept(group, lambda parameter: parameter.requires_grad))
    optimizer.param_groups[:] = [g for g in optimizer.param_groups if g["params"] or keep_empty_groups]


def names(optimizer: PolyakOptimizer, model: Module) -> dict[Tensor, str]:
    held = set(optimizer.parameters())
    return {parameter: _unwrapped(name) for name, parameter in model.named_parameters() if parameter in held}


def follow_fsdp1(
    optimizer: PolyakOptimizer, old_names: dict[Tensor, str], wrapped: Module, all_: bool
) -> None:
    """Point the groups at the parameters that FSDP1 left. `all_` says that they held every trained one."""
    new = {_unwrapped(name): parameter for name, parameter in wrapped.named_parameters()}
    if all(name in new for name in old_names.values()):
        for group in optimizer.param_groups:
            group["params"] = [new[old_names[p]] if p in old_names else p for p in group["params"]]
    elif all_ and len(optimizer.param_groups) == 1:
        _replace(optimizer.param_groups[0], _trainable(wrapped))
    else:
        raise ValueError(
            "FSDP has flattened the parameters, so the optimizer's groups cannot be kept: set "
            "use_orig_params to true, or give the optimizer all of model.parameters() as one group, and "
            "any weight_decay itself."
        )


def apply_weight_decay(trainer: Any, optimizer: PolyakOptimizer, model: Module) -> None:
    """Apply `args.weight_decay` as the Trainer does to its own optimizer, unless ours has a decay."""
    decay, groups = trainer.args.weight_decay, optimizer.param_groups
    if not decay or optimizer.defaults["weight_decay"] or any(group["weight_decay"] for group in groups):
        return
    if trainer.lr_scheduler is not None and not trainer._created_lr_scheduler:
        raise ValueError(
            f"weight_decay={decay} in TrainingArguments needs new parameter groups, which the scheduler in "
            f"optimizers= would not know: pass weight_decay to {optimizer.name} or its groups instead."
        )
    wanted = set(trainer.get_decay_parameter_names(model))
    decayed = {parameter for name, parameter in model.named_parameters() if name in wanted}
    halves = [{**_kept(group, decayed.__contains__), "weight_decay": decay} for group in groups]
    halves += [_kept(group, lambda parameter: parameter not in decayed) for group in groups]
    groups[:] = [group for group in halves if group["params"]]
