"""All that can be judged from a DeepSpeed config alone, as a plain dict and with no DeepSpeed imported."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...engine import spelling
from ...engine.options import Options, refuse_adam_lr
from ...engine.spelling import FIXED, IMPLEMENTATION
from ...optim import SPS, SPSIMA, SPSAdam, SPSMuon
from ...targets import from_config
from .modes import refused_modes
from .values import is_on, number, setting

type Rule = type[SPS] | type[SPSIMA] | type[SPSAdam] | type[SPSMuon]
RULES: tuple[Rule, ...] = (SPS, SPSIMA, SPSAdam, SPSMuon)

_ARGUMENTS = {"lr", "muon", "momentum", "betas", "eps", *Options.__annotations__}
# A scheduler's parameter that holds its peak, and the default where that is not the optimizer's `lr`.
_PEAKS = {
    "WarmupLR": ("warmup_max_lr", None),
    "WarmupDecayLR": ("warmup_max_lr", 0.001),
    "WarmupCosineLR": ("", None),  # it peaks at the optimizer's `lr`
    "OneCycle": ("cycle_max_lr", None),
    "LRRangeTest": ("lr_range_test_min_lr", 0.001),
    "OneCycleLR": ("max_lr", None),
    "CyclicLR": ("max_lr", None),
}


def rule_named(name: object) -> Rule | None:
    """The optimizer that a config's `type` names, in any letter case, if it is one of ours."""
    plain = re.sub("^sps[-_]", "sps", str(name).lower())
    return next((rule for rule in RULES if rule.__name__.lower() == plain), None)


def rule_of(config: Mapping[str, Any]) -> Rule | None:
    return rule_named(setting(config, "optimizer.type"))


def resolve_auto(config: dict[str, Any]) -> None:
    """If it names one of ours, settle the values that Accelerate and the Trainer would take from AdamW's."""
    if rule_of(config):
        options = config["optimizer"].get("params", {})
        for name in ("lr", "betas", "eps"):
            if options.get(name) == "auto":
                del options[name]
        if setting(config, "scheduler.params.warmup_max_lr") == "auto":
            config["scheduler"]["params"]["warmup_max_lr"] = options.get("lr", 1.0)


def refuse_misspelling(name: object) -> None:
    if str(name).lower().startswith("sps") and rule_named(name) is None:
        names = {rule.__name__.lower(): rule.__name__ for rule in RULES}
        close = difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0)[0]
        raise ValueError(f'There is no optimizer of type "{name}": did you mean "{names[close]}"?')


def optimizer_options(params: Mapping[str, Any] | None) -> dict[str, Any]:
    """A config's `optimizer.params` as keyword arguments. "auto" stands for the default."""
    if not isinstance(params, Mapping | None):
        raise TypeError(f'optimizer.params is {params!r}: write an object, such as {{"weight_decay": 0.1}}.')
    options = {}
    for name, value in (params or {}).items():
        if name in FIXED and value != "auto" and is_on(value) != FIXED[name]:
            raise ValueError(
                f"optimizer.params.{name}={value!r} has no counterpart: the Polyak optimizers behave as "
                f"AdamW does with {name}={FIXED[name]}. Remove it."
            )
        automatic = name in _ARGUMENTS and value in ("auto", ["auto", "auto"])
        if not (automatic or name in FIXED or name in IMPLEMENTATION):
            options[name] = number(value)
    if "target" in options:
        options["target"] = from_config(options["target"])
    if "state_dtype" in options:
        options["state_dtype"] = spelling.dtype(options["state_dtype"])
    return options


def _optimizer_problems(block: Mapping[str, Any], rule: Rule) -> Iterator[str]:
    for key in block:  # DeepSpeed passes over one that it does not know
        if key in _ARGUMENTS:
            yield f'optimizer.{key} would be ignored: move it into "params".'
        elif key != "params" and difflib.get_close_matches(key.lower(), ["params"]):
            yield f'optimizer.{key} would be ignored: did you mean "params"?'
    params = block.get("params")
    for one in [{name: params[name]} for name in params] if isinstance(params, Mapping) else [params]:
        try:
            rule([torch.zeros(1, device="cpu")], **optimizer_options(one))
        except (ValueError, TypeError) as error:
            yield str(error) if str(error).startswith("optimizer.params") else f"optimizer.params: {error}"


def _check_peaks(peaks: object, owner: str, name: str) -> None:
    """`peaks` is one rate or one for each group, or a word that a host will replace."""
    peaks = number(peaks)
    if rates := [p for p in (peaks if isinstance(peaks, tuple) else [peaks]) if isinstance(p, int | float)]:
        refuse_adam_lr(owner, max(rates), name)


def check_scheduler(scheduler: object, owner: str) -> None:
    """DeepSpeed's schedulers keep their peaks out of the groups, so the optimizer would see them late."""
    for name in ("max_lrs", "org_lrs", "min_lr"):
        if isinstance(peaks := getattr(scheduler, name, None), list):
            _check_peaks(list(map(float, peaks)), owner, "the scheduler's peak lr")


def _scheduler_problems(config: Mapping[str, Any], owner: str) -> Iterator[str]:
    given = str(setting(config, "scheduler.type"))
    for kind in {*_PEAKS, *torch.optim.lr_scheduler.__all__}:
        if kind.lower() == given.strip().lower():
            if kind != given:
                yield f'scheduler.type is "{given}", which DeepSpeed does not know: write "{kind}".'
            name, default = _PEAKS.get(kind, ("", None))
            peaks = setting(config, place := f"scheduler.params.{name}")
            try:
                _check_peaks(default if peaks is None else peaks, owner, place)
            except ValueError as error:
                yield str(error)


def check_config(config: Mapping[str, Any]) -> Rule | None:
    """Raise a ValueError with a line for each thing to change, since every new start waits in a queue.

    Returns the optimizer that the config names, or None if it leaves that to the script or names another.
    """
    refuse_misspelling(setting(config, "optimizer.type"))
    problems = list(refused_modes(config))
    if rule := rule_of(config):
        problems += _optimizer_problems(config["optimizer"], rule)
    problems += _scheduler_problems(config, rule.__name__ if rule else "A Polyak optimizer")
    if problems:
        raise ValueError("\n".join(problems))
    return rule
