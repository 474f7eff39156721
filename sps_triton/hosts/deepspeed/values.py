"""Reads the values of a DeepSpeed config as DeepSpeed does, and as people write them."""

import re
from collections.abc import Mapping
from typing import Any


def setting(config: Any, path: str) -> Any:
    """The value at a dotted path, or None."""
    for key in path.split("."):
        config = config.get(key) if isinstance(config, Mapping) else None
    return config


def number(value: Any) -> Any:
    """YAML and templates leave a number such as 1e-8 as a string."""
    if isinstance(value, list | tuple):
        return tuple(map(number, value))
    if isinstance(value, str) and re.fullmatch(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*", value):
        return float(value)
    return value


def is_on(value: Any) -> bool:
    """DeepSpeed reads a switch through pydantic, which also takes it as a string."""
    return bool(number(value)) and str(value).lower() not in ("auto", "false", "f", "no", "n", "off", "none")


def bf16_has(config: Mapping[str, Any], switch: str) -> bool:
    return is_on(setting(config.get("bf16", config.get("bfloat16")), switch))
