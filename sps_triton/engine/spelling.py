"""Reads arguments as trainers pass them on: as text, and among those meant for another optimizer."""

import ast
from collections.abc import Mapping
from typing import Any

import torch

# These choose among the implementations of Adam, and mean nothing here.
IMPLEMENTATION = {"torch_adam", "fused", "foreach", "set_grad_none", "fp32_optimizer_states"}
# AdamW's and Prodigy's switches, each with the value that describes what the Polyak optimizers always do.
FIXED = {
    **dict.fromkeys(("adam_w_mode", "adamw_mode", "bias_correction"), True),
    **dict.fromkeys(("decouple", "use_bias_correction", "safeguard_warmup"), True),
    "amsgrad": False,
}
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_DTYPES = {"bf16": "bfloat16", "fp32": "float32", "fp64": "float64", "int8": "int8"}


def _literal(node: ast.expr) -> object:
    """As `ast.literal_eval`, but a word needs no quotes."""
    match node:
        case ast.Name() | ast.Attribute():
            return _WORDS.get((word := ast.unparse(node)).lower(), word)
        case ast.Tuple(parts) | ast.List(parts):
            return tuple(map(_literal, parts))
    return ast.literal_eval(node)


def value(given: Any) -> Any:
    """What a string spells. One that spells nothing is left for the check of its argument to name."""
    if not isinstance(given, str):
        return given
    try:
        return _literal(ast.parse(given.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError):
        return given


def keywords(text: str) -> dict[str, object]:
    """The arguments in a text such as "betas=(0.8, 0.9), state_dtype=int8". Nothing in it is run."""
    try:
        match ast.parse(f"f({text})", mode="eval").body:
            case ast.Call(ast.Name(), [], pairs) if all(pair.arg for pair in pairs):
                return {str(pair.arg): _literal(pair.value) for pair in pairs}
    except (SyntaxError, ValueError, TypeError):
        pass
    raise ValueError(
        f"{text!r} is not a list of arguments: write name=value with commas between, a pair in brackets and "
        "a path in quotes, as in betas=(0.8, 0.9), target={'teacher': 'models/big'}."
    )


def dtype(given: Any) -> Any:
    if not isinstance(given := value(given), str):
        return given
    name = given.lower().removeprefix("torch.")
    if (name := _DTYPES.get(name, name)) not in _DTYPES.values():
        raise ValueError(
            f'state_dtype="{given}" is not valid: use "bfloat16", "int8", "float32" or "float64".'
        )
    return getattr(torch, name)


def unexplained(owner: str, given: Mapping[str, object]) -> list[str]:
    """The names among another optimizer's arguments that cannot simply be passed over."""
    for name in FIXED.keys() & given.keys():
        if value(given[name]) != FIXED[name]:
            raise ValueError(
                f"{name}={given[name]!r} has no counterpart: {owner} always behaves as with "
                f"{name}={FIXED[name]}. Remove it."
            )
    return [name for name in given if name not in FIXED and name not in IMPLEMENTATION]
