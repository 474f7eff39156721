"""The Trainer's glue for DeepSpeed, which assumes AdamW."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...optim import PolyakOptimizer, find_optimizer
from .. import deepspeed_auto
from ..deepspeed.engine import MAY_REGROUP
from ..registry import Host, Original, shadowed
from .schedule import as_multipliers

HOST = Host("transformers")
_GLUE = "transformers.integrations.deepspeed"
HOLDER = HOST.uses(
    "HfTrainerDeepSpeedConfig",
    *("config", "mismatches"),
    why="While an engine is built, it and Accelerate's plugin hold a config without AdamW.",
    patched=True,
)
# The Trainer insists that these equal its arguments for AdamW.
_UNRELATED = ("- ds optimizer.params.", "- ds scheduler.params.warmup_max_lr")


def our_options(trainer: Any) -> dict[str, Any] | None:
    """The `optimizer.params` of the Trainer's DeepSpeed config, if that names a Polyak optimizer."""
    plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    config = getattr(plugin, "deepspeed_config", {})
    return config["optimizer"].get("params", {}) if deepspeed_auto.names_ours(config) else None


def _without_unrelated(mismatches: list[str]) -> list[str]:
    return [line for line in mismatches if not line.startswith(_UNRELATED)]


@HOST.patch(f"{_GLUE}:HfTrainerDeepSpeedConfig.trainer_config_process", why='"auto" must not mean Adam\'s.')
def _config_process(original: Original[None], holder: Any, *args: object, **kwargs: object) -> None:
    ours = deepspeed_auto.names_ours(getattr(holder, "config", {}))
    if ours:
        deepspeed_auto.use_our_defaults(holder.config)
    original(holder, *args, **kwargs)
    if ours:
        holder.mismatches = _without_unrelated(holder.mismatches)


@contextmanager
def keeping(trainer: Any, optimizer: PolyakOptimizer) -> Iterator[None]:
    """Make the engine that is built in this context step `optimizer`.

    The config is changed in a copy, because the same arguments may serve a Trainer with AdamW later.
    """
    plugin = trainer.accelerator.state.deepspeed_plugin
    HOST.require()
    HOLDER.require(holder := plugin.hf_ds_config)
    config = {**copy.deepcopy(holder.config), MAY_REGROUP: True}
    if deepspeed_auto.names_ours(config):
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
    trainer._polyak_given = optimizer, {**optimizer.__getstate__(), "param_groups": groups, "state": None}
    mismatches = _without_unrelated(holder.mismatches)
    with shadowed(holder, config=config, mismatches=mismatches), shadowed(plugin, deepspeed_config=config):
        yield


@HOST.patch(f"{_GLUE}:deepspeed_optim_sched", why="It would put AdamW in place of the Trainer's optimizer.")
def _optim_sched(original: Original[object], trainer: Any, *args: object, **kwargs: object) -> object:
    if given := vars(trainer).get("_polyak_given"):
        trainer.optimizer = given[0]
    return original(trainer, *args, **kwargs)


def start_afresh(trainer: Any) -> None:
    """Each `train()` builds a new engine, and as with AdamW that gets a new optimizer."""
    if given := vars(trainer).pop("_polyak_given", None):
        used, made_of = given
        if find_optimizer(trainer) is used:
            kind: Any = type(used)
            trainer.optimizer = kind.__new__(kind)
            trainer.optimizer.__setstate__({**made_of, "state": defaultdict(dict)})
    elif find_optimizer(trainer.optimizer) not in (None, trainer.optimizer) and trainer.is_deepspeed_enabled:
        trainer.optimizer = None  # it came from the config, and will again
