"""The Trainer's glue for DeepSpeed, which assumes AdamW."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from ...optim import PolyakOptimizer, find_optimizer
from .. import deepspeed_auto
from ..patching import shadowed
from .host import HOST
from .schedule import as_multipliers

# The Trainer insists that these equal its arguments for AdamW.
_UNRELATED = ("- ds optimizer.params.", "- ds scheduler.params.warmup_max_lr")


def install(module: ModuleType) -> None:
    HOST.patch(getattr(module, "HfTrainerDeepSpeedConfig", module), "trainer_config_process", _config_process)
    HOST.patch(module, "deepspeed_optim_sched", _optim_sched)


def our_options(trainer: Any) -> dict[str, Any] | None:
    """The `optimizer.params` of the Trainer's DeepSpeed config, if that names a Polyak optimizer."""
    plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    config = getattr(plugin, "deepspeed_config", {})
    return config["optimizer"].get("params", {}) if deepspeed_auto.names_ours(config) else None


def _without_unrelated(mismatches: list[str]) -> list[str]:
    return [line for line in mismatches if not line.startswith(_UNRELATED)]


def _config_process(original: Callable[..., None], holder: Any, *args: Any, **kwargs: Any) -> None:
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
    holder = plugin.hf_ds_config
    config = copy.deepcopy(holder.config)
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
    made_of = {**optimizer.__getstate__(), "param_groups": _copied(optimizer.param_groups), "state": None}
    trainer._polyak_given = optimizer, made_of
    mismatches = _without_unrelated(holder.mismatches)
    with shadowed(holder, config=config, mismatches=mismatches), shadowed(plugin, deepspeed_config=config):
        yield


def _copied(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{**group, "params": list(group["params"])} for group in groups]


def _optim_sched(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """`deepspeed_init` has just dropped the Trainer's optimizer, and this call would make an AdamW."""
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
