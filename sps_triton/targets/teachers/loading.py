"""Loads a teacher by its name or folder."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch.nn import Module

from ..vocabulary import Tokenizer
from .placement import FIRST_RANK_ALONE, Fsdp, Placement, Zero3


@contextmanager
def _settings_of(placement: Placement) -> Iterator[None]:
    """`from_pretrained` reads how to shard from the process's settings, which are the student's."""
    from transformers.integrations import deepspeed

    students = deepspeed._hf_deepspeed_config_weak_ref and deepspeed._hf_deepspeed_config_weak_ref()
    alone = None if isinstance(placement, Fsdp) else os.environ.pop(FIRST_RANK_ALONE, None)
    deepspeed.unset_hf_deepspeed_config()
    try:
        # While this object lives, each layer is sharded as it is made.
        _config = isinstance(placement, Zero3) and deepspeed.HfDeepSpeedConfig(placement.config())
        yield
    finally:
        deepspeed.set_hf_deepspeed_config(students) if students else deepspeed.unset_hf_deepspeed_config()
        os.environ.update({FIRST_RANK_ALONE: alone} if alone else {})


def _source(options: Mapping[str, object]) -> dict[str, object]:
    return {key: options[key] for key in options.keys() & {"revision", "token", "cache_dir", "subfolder"}}


def load_tokenizer(name: str, options: Mapping[str, object]) -> Tokenizer:
    """The one that is stored beside a model."""
    from transformers import AutoTokenizer

    problem = f"The teacher {name!r} has no tokenizer beside it, and text needs one: give --tokenizer."
    if not name:
        raise ValueError("This teacher has no folder, and text needs a tokenizer: pass tokenizer=.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **_source(options))
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"{problem}\n{error}") from error
    # For a folder of weights alone, Transformers may make one that has only its special tokens.
    if tokenizer.get_vocab().keys() <= tokenizer.get_added_vocab().keys():
        raise ValueError(problem)
    return tokenizer


def load(name: str, placement: Placement, options: Mapping[str, object]) -> Module:
    """The model in the class that it was saved from. `options` go to `from_pretrained`."""
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **_source(options))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"The teacher {name!r} cannot be loaded: give a folder or Hub name of a Transformers model. One "
            f"that needs its own code must be loaded by your script, and passed as Teacher(model).\n{error}"
        ) from error
    saved = (config.architectures or [""])[0]
    kind = getattr(transformers, saved, transformers.AutoModel)
    bare = saved.endswith("Model") and "Head" not in saved
    if bare or transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        seq2seq = config.is_encoder_decoder
        kind = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    # A config.json may name an attention kernel on the Hub, which is code too.
    options = {"attn_implementation": None, **options, "trust_remote_code": False, "weights_only": True}
    with _settings_of(placement), torch.random.fork_rng(devices=[]):
        model, report = kind.from_pretrained(
            name, dtype=placement.dtype or "auto", output_loading_info=True, **options
        )
    if report["missing_keys"]:
        raise ValueError(
            f"The teacher {name!r} has no trained {', '.join(sorted(report['missing_keys'])[:3])}, so its "
            "loss would be that of random weights: choose a model that was saved with its output layer."
        )
    return model
