"""Tokenises a data set's text for scoring."""

import copy
import reprlib
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datasets import Dataset

DEFAULT_COLUMN = "text"


def tokenised(split: "Dataset", tokenizer: Any, column: str, max_length: int | None) -> "Dataset":
    """`split` with "input_ids", and without its blank texts."""
    import datasets

    if column not in split.column_names:
        raise ValueError(
            f'The data set has neither "input_ids" nor {column!r}, only {split.column_names}: name its '
            "column of text with --text-column. A CSV file must begin with its header, and use commas."
        )
    name = datasets.fingerprint.Hasher.hash((split._fingerprint, tokenizer, column, max_length))
    tokenizer = copy.deepcopy(tokenizer)  # a call leaves its truncation behind, which would change that name

    def add_tokens(rows: dict[str, list], places: list[int]) -> dict[str, list]:
        for place, text in zip(places, rows[column], strict=True):
            if not isinstance(text, str):
                raise ValueError(
                    f"Example {place + 1} has {column!r}: {reprlib.repr(text)}, which is not text: mend it "
                    "or take it out. Render a chat with the tokenizer's apply_chat_template first."
                )
        kept = [i for i, text in enumerate(rows[column]) if text.strip()]
        texts, cuts = [rows[column][i] for i in kept], max_length is not None
        ids = (
            tokenizer(texts, truncation=cuts, max_length=max_length, verbose=False).input_ids if kept else []
        )
        for i, tokens in zip(kept, ids, strict=True):
            if len(tokens) > (limit := tokenizer.model_max_length) and not cuts:
                raise ValueError(
                    f"Example {places[i] + 1} has {len(tokens)} tokens, and the tokenizer's model reads "
                    f"{limit}: split the text, or cut it with --max-length {limit}."
                )
        return {**{key: [values[i] for i in kept] for key, values in rows.items()}, "input_ids": ids}

    # Left to itself, datasets would write this beside the input.
    (folder := Path(datasets.config.HF_DATASETS_CACHE, "sps_triton")).mkdir(parents=True, exist_ok=True)
    result = split.with_format(None).map(
        add_tokens,
        with_indices=True,
        batched=True,
        features=datasets.Features({**split.features, "input_ids": datasets.List(datasets.Value("int32"))}),
        cache_file_name=str(folder / f"{name}.arrow"),
        new_fingerprint=name,
        desc="Tokenising",
    )
    if blank := len(split) - len(result):
        warnings.warn(f"{blank} of {len(split)} examples have a blank text, and are left out.", stacklevel=1)
    return result
