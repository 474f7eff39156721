"""The Trainer's glue for DeepSpeed, which assumes AdamW."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.nn import Module

from ...optim import PolyakOptimizer, find_optimizer
from ..deepspeed.config import resolve_auto, rule_of
from ..deepspeed.engine import MAY_REGROUP
from ..registry import Host, Original, shadowed
from .host import Trainer
from .schedule import as_multipliers, multiplier

HOST = Host("transformers")
_HOLDER = "transformers.integrations.deepspeed:HfTrainerDeepSpeedConfig"
_WHY = "While an engine is built, it and Accelerate's plugin hold a config without AdamW."
HOLDER = HOST.replaces("HfTrainerDeepSpeedConfig", "config", "mismatches", why=_WHY)
# The Trainer insists that these equal its arguments for AdamW.
_UNRELATED = ("- ds optimizer.params.", "- ds scheduler.params.warmup_max_lr")


def our_options(trainer: Trainer) -> dict[str, Any] | None:
    """The `optimizer.params` of the Trainer's DeepSpeed config, if that names a Polyak optimizer."""
    plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    config = getattr(plugin, "deepspeed_config", {})
    return config["optimizer"].get("params", {}) if rule_of(config) else None


def _without_unrelated(mismatches: list[str]) -> list[str]:
    return [line for line in mismatches if not line.startswith(_UNRELATED)]


@HOST.patch(f"{_HOLDER}.trainer_config_process", why='"auto" must not mean Adam\'s.')
def _config_process(
    original: Original[None], holder: Any, args: Any, *more: object, **kwargs: object
) -> None:
    if rule_of(config := getattr(holder, "config", {})) and multiplier(args.learning_rate):
        options = config["optimizer"].setdefault("params", {})
        if options.get("lr", "auto") == "auto":
            options["lr"] = args.learning_rate
    resolve_auto(config)
    original(holder, args, *more, **kwargs)
    if rule_of(config):
        holder.mismatches = _without_unrelated(holder.mismatches)


@HOST.patch(
    "transformers.integrations.deepspeed:deepspeed_sp_compute_loss",
    why="Under Ulysses it gives each rank's part the value of the whole loss.",
    otherwise="The first step refuses the ranks' equal losses.",
)
def _whole_loss(
    original: Original[object], accelerator: object, model: Module, *args: object, **kwargs: object
) -> object:
    if (binding := vars(model).get("_polyak_binding")) and binding.sequences:
        binding.sequences.whole_losses = True
    return original(accelerator, model, *args, **kwargs)


@contextmanager
def keeping(trainer: Trainer, optimizer: PolyakOptimizer) -> Iterator[None]:
    """Make the engine that is built in this context step `optimizer`.

    The config is changed in a copy, because the same arguments may serve a Trainer with AdamW later.
    """
    plugin = trainer.accelerator.state.deepspeed_plugin
    HOST.require()
    HOLDER.require(holder := plugin.hf_ds_config)
    config = {**copy.deepcopy(holder.config), MAY_REGROUP: True}
    if rule_of(config):
        raise ValueError(
            f"Both the Trainer and the DeepSpeed config were given a Polyak optimizer: remove the Trainer's "
            f'{optimizer.name}, or the config\'s "optimizer".'
        )
    if (replaced := config.pop("optimizer", None)) and trainer.args.should_log:
        warnings.warn(
            f"{optimizer.name} takes the place of the DeepSpeed config's {replaced.get('type')}.",
            stacklevel=1,
        )
    if "params" in (schedule := config.get("scheduler", {})):
        peak = optimizer.defaults["lr"]
        schedule["params"] = as_multipliers(schedule["params"], trainer.args.learning_rate, peak)
    # DeepSpeed is about to put flat partitions into the groups.
    groups = [{**group, "params": list(group["params"])} for group in optimizer.param_groups]
    made_of = {**optimizer.__getstate__(), "param_groups": groups, "state": defaultdict(dict)}
    vars(trainer)["_polyak_given"], create = (optimizer, made_of), trainer.create_optimizer

    def create_optimizer(*args: Module) -> object:
        trainer.optimizer = optimizer  # the glue has dropped it, and AdamW would be made
        return create(*args)

    with (
        shadowed(holder, config=config, mismatches=_without_unrelated(holder.mismatches)),
        shadowed(plugin, deepspeed_config=config),
        shadowed(trainer, create_optimizer=create_optimizer),
    ):
        yield


def start_afresh(trainer: Trainer) -> None:
    """Each `train()` builds a new engine, and as with AdamW that gets a new optimizer."""
    if given := vars(trainer).pop("_polyak_given", None):
        used, made_of = given
        if find_optimizer(trainer) is used:
            kind: Any = type(used)
            trainer.optimizer = fresh = kind.__new__(kind)
            fresh.__setstate__(made_of)
    elif find_optimizer(trainer.optimizer) not in (None, trainer.optimizer) and trainer.is_deepspeed_enabled:
        trainer.optimizer = None  # it came from the config, and will again
