"""Whether the hosts can read a DeepSpeed config, and a Polyak optimizer can run with it."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..hosts.deepspeed.config import check_config, rule_of
from ..hosts.deepspeed.modes import unknown
from ..hosts.deepspeed.values import setting
from . import Finding

LARGEST = 1 << 20


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(
                f'"{key}" stands {count} times in one object, which DeepSpeed refuses: keep one.'
            )
    return dict(pairs)


def _text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(LARGEST + 1)
    if len(data) > LARGEST:
        raise ValueError("it is larger than 1 MiB, so it is no DeepSpeed config.")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 (at byte {error.start}): save it as UTF-8.") from None


def _as_deepspeed_reads(text: str, error: json.JSONDecodeError) -> Any:
    """Its reader takes comments and a BOM, but also makes some object of nearly any text."""
    with suppress(ImportError, ValueError):
        import hjson

        config = hjson.loads(text, object_pairs_hook=_without_repeats)
        if rule_of(config):
            return config
    raise ValueError(f"it is not JSON: {error}.")


def _findings(path: Path) -> Iterator[Finding]:
    text = _text(path)
    try:
        config = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        config = _as_deepspeed_reads(text, error)
        note = f"deepspeed.initialize reads it, but the Trainer and Accelerate need plain JSON: {error}."
        yield "note", note
    if not isinstance(config, dict):
        raise ValueError('it must hold one object, such as {"optimizer": {"type": "SPSAdam"}}.')
    named = setting(config, "optimizer.type")
    if named is not None and not re.fullmatch(r"[\w-]+", str(named), re.ASCII):
        raise ValueError(f'optimizer.type is {named!r}, which no optimizer is called: write "SPSAdam".')
    rule = check_config(config)
    for key in unknown(config):
        yield "note", f'"{key}" is not known: if DeepSpeed reads it, initialize will refuse it.'
    if rule is not None:
        stage = setting(config, "zero_optimization.stage") or 0
        yield "ok", f"{rule.__name__} is supported with this config (ZeRO stage {stage})."
    else:
        named = named or "no optimizer"
        yield (
            "note",
            f'its modes are supported, but it names {named}: write "optimizer": {{"type": "SPSAdam"}}, '
            "unless the script or --optimizer supplies a Polyak optimizer.",
        )


def check(path: Path) -> Iterator[Finding]:
    try:
        yield from _findings(path)
    except OSError as error:
        yield "problem", f"{error.strerror}."
    except ValueError as error:
        yield from (("problem", line) for line in str(error).splitlines())
