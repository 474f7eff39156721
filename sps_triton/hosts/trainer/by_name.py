"""`optim="sps_adam"`: TrainingArguments choose our optimizer, and those that are recorded name it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import wrapt

from ...engine import spelling
from ...engine.options import BatchTarget
from ...optim import SPS, SPSIMA, PolyakOptimizer, SPSAdam, SPSMuon, find_optimizer
from ..deepspeed.config import optimizer_options
from ..registry import Original, shadowed
from .host import TRAINER, WHERE, Trainer
from .schedule import as_multipliers, multiplier

NAMES = {"sps": SPS, "sps_ima": SPSIMA, "sps_adam": SPSAdam, "sps_muon": SPSMuon}
MEMBERS = TRAINER.uses(
    "OptimizerNames",
    "_member_names_",
    "_member_map_",
    "_value2member_map_",
    why="The enum gains our names, because `optim` and `--optim` take only its members.",
    otherwise="Transformers refuses the name.",
)

type Factory = tuple[type, dict[str, Any]]


@wrapt.when_imported("transformers.training_args")
def _add_names(module: ModuleType) -> None:
    names: Any = getattr(module, "OptimizerNames", None)
    if not all(hasattr(names, table) for table in MEMBERS.names):
        return
    for name in NAMES:
        member: Any = str.__new__(names, name)
        vars(member).update(_name_=name.upper(), _value_=name, _sort_order_=len(names), __objclass__=names)
        # As plain text, it lets training_args.bin open where this package is not installed.
        member.__reduce_ex__ = lambda _, name=name: (str, (name,))
        setattr(names, member.name, member)
        names._member_names_.append(member.name)
        names._member_map_[member.name] = names._value2member_map_[name] = member


def chosen(args: Any) -> Factory | None:
    """The class and the keywords that `optim` and `optim_args` ask for, if the class is ours."""
    if (kind := NAMES.get(args.optim)) is None:
        return None
    given = args.optim_args or {}
    try:
        return kind, optimizer_options(given if isinstance(given, Mapping) else spelling.keywords(given))
    except ValueError as error:
        raise ValueError(f"optim_args: {error}") from None


@TRAINER.patch(
    f"{WHERE}.get_optimizer_cls_and_kwargs",
    why="A script that makes the Trainer's optimizer early gets ours by its name.",
    otherwise="Transformers stops such a script.",
)
def _class_and_keywords(original: Original[Factory], args: Any, model: object = None) -> Factory:
    if (factory := chosen(args)) is None:
        return original(args, model)
    return factory[0], {"lr": multiplier(args.learning_rate) or 1.0, **factory[1]}


def described(optimizer: PolyakOptimizer) -> dict[str, object]:
    """Its arguments. The groups hold the decay that was applied. A teacher's name may be a private path."""
    own = {name: getattr(optimizer, name) for name in ("target", "fresh", "state_dtype")}
    if isinstance(optimizer.target, BatchTarget):
        own["target"] = type(optimizer.target).__name__
    decay = max(group["weight_decay"] for group in optimizer.param_groups)
    options = {**optimizer.defaults, **own, "weight_decay": decay}
    return {name: value for name, value in options.items() if value is not None}


def _recorded(args: Any, holder: object) -> AbstractContextManager[None]:
    """Only for a while, because the same arguments may serve a Trainer with AdamW later."""
    optimizer = find_optimizer(holder)
    name = next((name for name, kind in NAMES.items() if isinstance(optimizer, kind)), None)
    if optimizer is None or name is None:
        return nullcontext()
    options, peak = described(optimizer), float(optimizer.defaults["lr"])
    del options["lr"]
    if not optimizer.defaults["weight_decay"]:
        del options["weight_decay"]  # it is the Trainer's, which spares norms and biases
    rates = args.lr_scheduler_kwargs
    return shadowed(
        args,
        optim=name,
        optim_args=", ".join(f"{key}={value}" for key, value in options.items()),
        learning_rate=peak,
        lr_scheduler_kwargs=rates and as_multipliers(rates, args.learning_rate, peak),
    )


_RECORDS = {"why": "The recorded arguments name the optimizer that trains.", "otherwise": "They name AdamW."}


@TRAINER.patch("transformers.trainer_callback:CallbackHandler.on_train_begin", **_RECORDS)
def _begin(original: Original[object], handler: object, args: Any, *more: object, **kwargs: object) -> object:
    with _recorded(args, handler):
        return original(handler, args, *more, **kwargs)


@TRAINER.patch(f"{WHERE}.save_model", **_RECORDS)
def _save_model(original: Original[None], trainer: Trainer, *args: object, **kwargs: object) -> None:
    with _recorded(trainer.args, trainer):
        original(trainer, *args, **kwargs)
