"""Reads the scalars of a saved parameter group, in every format that has been released.

Format 3 holds a flat list of "name=value" strings, padded to one length. torch.distributed.checkpoint loads
only the keys and places that a new optimizer has too, so a dict or a shorter list would lose some.
"""

import math
from collections.abc import Mapping, Sequence

from ..directions.direction import Options
from ..formulas.scalars import ratio
from ..rules.default import FAR
from .options import ParamGroup

FORMAT = 3
_PLACES = 32

# Formats 1 and 2 hold a list of numbers, in this order. Format 1 lacks the last.
_KEPT = ("step", "skipped", "zero_run", "peak_lr", "loss", "target", "grad_norm", "step_size", "mean_norm")
_HISTORY = ("age", "jump", "now", "old", "fall", "rise", "lowest", "peak_loss", "peak_step")


def entries(values: Mapping[str, float]) -> list[str]:
    return [f"{name}={float(value)!r}" for name, value in values.items()] + [""] * (_PLACES - len(values))


def scalars_of(group: Options, owner: str, names: Sequence[str]) -> dict[str, float]:
    """By name, as the present format has them. The optimizer called `owner` always saves all `names`."""
    if group.get("optimizer") != owner:
        raise ValueError(
            f"This optimizer state was saved by {group.get('optimizer', 'another optimizer')}, and "
            f"{owner} cannot continue from it: load the model's weights alone and start a new optimizer."
        )
    version, saved = group.get("format"), group.get("tracker", ())
    if version not in range(1, FORMAT + 1):
        raise ValueError(
            f"This optimizer state has format {version}, and this version of sps-triton reads up to format "
            f"{FORMAT}: update sps-triton."
        )
    try:
        if version in (1, 2):
            return _migrated(group)
        if len(saved) < _PLACES:
            raise ValueError
        values = {name: float(value) for name, value in (str.split(entry, "=") for entry in saved if entry)}
        return values | {name: values[name] for name in names}
    except (TypeError, ValueError, KeyError):
        raise ValueError(f"This optimizer state is damaged: its tracker is {saved!r}.") from None


def upgrade_options(group: ParamGroup) -> None:
    """Format 2 raised the momentum for a quiet loss, and lengthened the step to match. Both are kept."""
    if group.get("format") == 2 and group["safeguard"]:
        boost = _boost(_by_position(group))
        if (beta := _momentum(group)) and boost > 1:
            beta = boost * beta / (1 + (boost - 1) * beta)
            group.update({"betas": (beta, group["betas"][1])} if "betas" in group else {"momentum": beta})


def _momentum(group: Options) -> float:
    momentum = group["betas"][0] if "betas" in group else group.get("momentum", 0.0)
    return 0.0 if momentum == "average" else momentum


def _boost(old: dict[str, float]) -> float:
    quiet = ratio(max(old["fall"] - 10 * old["rise"], 0.0), old["fall"])
    return 1 + 3 * quiet * ratio(old["age"], old["step"]) ** 2


def _by_position(group: Options) -> dict[str, float]:
    """Strings are what such a load has left of the new optimizer's own list."""
    numbers = [float(entry) for entry in group["tracker"] if not isinstance(entry, str)]
    return dict(zip(_KEPT + _HISTORY, numbers + [0.0] * (group["format"] == 1), strict=True))


def _migrated(group: Options) -> dict[str, float]:
    """The default rule of these formats followed the loss's history. Its usual step becomes the cap."""
    old = _by_position(group)
    values = {name: old[name] for name in _KEPT}
    if group["safeguard"] and old["mean_norm"] > 0:
        beta, boost = min(_momentum(group), 0.9), _boost(old) if group["format"] == 2 else 1.0
        gain = min(1 + boost * beta / (1 - beta), 20.0)
        progress = min(old["fall"], 4 * old["rise"] + old["fall"] * old["age"] / 100)
        size = min(4 * math.sqrt(gain) * progress / old["mean_norm"], old["peak_step"] or math.inf)
        loss = min(abs(old["now"] + old["target"]), FAR * old["now"] if old["now"] > 0 else math.inf)
        values |= {"inherited": size, "mean_loss": loss, "past_loss": loss, "mean_length": old["grad_norm"]}
    return values
