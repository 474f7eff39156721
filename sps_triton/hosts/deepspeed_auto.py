"""Keeps Adam's defaults out of the "auto" values of a DeepSpeed config that names a Polyak optimizer."""

from typing import Any

from .deepspeed.config import rule_named
from .deepspeed.values import setting


def names_ours(config: dict[str, Any]) -> bool:
    return rule_named(setting(config, "optimizer.type")) is not None


def use_our_defaults(config: dict[str, Any]) -> None:
    """Resolve the values that Accelerate and the Trainer would fill in from AdamW's arguments."""
    options = config["optimizer"].get("params", {})
    for name in ("lr", "betas", "eps"):
        if options.get(name) == "auto":
            del options[name]
    schedule = config.get("scheduler", {}).get("params", {})
    if schedule.get("warmup_max_lr") == "auto":
        schedule["warmup_max_lr"] = options.get("lr", 1.0)
