"""Loads a teacher by its name or folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module

# Under FSDP with this set, `from_pretrained` leaves all but each node's first rank with zeros or nothing.
_FIRST_RANK_ALONE = "FSDP_CPU_RAM_EFFICIENT_LOADING"


def loads_on_first_rank_alone() -> bool:
    return os.environ.get(_FIRST_RANK_ALONE, "").lower() in ("1", "true", "yes", "on", "y", "t")


@contextmanager
def on_every_rank() -> Iterator[None]:
    """Within this, a load gives each rank the weights."""
    setting = os.environ.pop(_FIRST_RANK_ALONE, None)
    try:
        yield
    finally:
        if setting is not None:
            os.environ[_FIRST_RANK_ALONE] = setting


def load(name: str, dtype: torch.dtype | None, options: dict[str, Any]) -> Module:
    """The model in the class that it was saved from. `options` go to `from_pretrained`."""
    import transformers

    source = {key: options[key] for key in options.keys() & {"revision", "token", "cache_dir", "subfolder"}}
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **source)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"The teacher {name!r} cannot be loaded: give a folder or Hub name of a Transformers model. One "
            f"that needs its own code must be loaded by your script, and passed as Teacher(model).\n{error}"
        ) from error
    kind: Any = getattr(transformers, (config.architectures or [""])[0], None)
    bare = getattr(kind, "__name__", "").endswith("Model") and "Head" not in kind.__name__
    if bare or transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        seq2seq = config.is_encoder_decoder
        kind = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    # A config.json may name an attention kernel on the Hub, which is code too.
    options = {"attn_implementation": None, **options, "trust_remote_code": False, "weights_only": True}
    with torch.random.fork_rng(devices=[]):
        model, report = kind.from_pretrained(name, dtype=dtype or "auto", output_loading_info=True, **options)
    if report["missing_keys"]:
        raise ValueError(
            f"The teacher {name!r} has no trained {', '.join(sorted(report['missing_keys'])[:3])}, so its "
            "loss would be that of random weights: choose a model that was saved with its output layer."
        )
    return model
