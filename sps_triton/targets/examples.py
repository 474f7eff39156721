"""Turns the rows of a tokenised data set into a teacher's batches."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .token_losses import IGNORED

_PADDING = {
    "input_ids": 0,
    "attention_mask": 0,
    "position_ids": 0,
    "token_type_ids": 0,
    "decoder_input_ids": 0,
    "decoder_attention_mask": 0,
    "labels": IGNORED,
}
COLUMNS = (*_PADDING, "label", "seq_lengths")


def _example(row: Mapping[str, Any], causal: bool) -> dict[str, Tensor]:
    if not row["input_ids"]:
        raise ValueError("The data set has an example without tokens: filter it out.")
    row = {"labels": row.get("label"), **row}
    example = {name: torch.tensor(row[name]) for name in _PADDING if row.get(name) is not None}
    if row.get("seq_lengths") is not None:
        example["position_ids"] = torch.cat([torch.arange(length) for length in row["seq_lengths"]])
    mask = example.setdefault("attention_mask", torch.ones_like(example["input_ids"]))
    if "labels" not in example:
        if not causal:
            raise ValueError('This teacher is not a causal language model, so the data set needs "labels".')
        example["labels"] = example["input_ids"].masked_fill(mask == 0, IGNORED)
    if example["labels"].is_floating_point():
        raise ValueError("A column holds cross-entropies, and these labels are not classes: use a Teacher.")
    if row.get("seq_lengths") is not None:
        # As in TRL, no packed sequence is predicted from the one before it.
        example["labels"][example["position_ids"] == 0] = IGNORED
    return example


def _collate(examples: Sequence[Mapping[str, Tensor]], causal: bool) -> dict[str, Tensor]:
    batch = {}
    for name, first in examples[0].items():
        values = [example[name] for example in examples]
        batch[name] = pad_sequence(values, True, _PADDING[name]) if first.ndim else torch.stack(values)
    # A causal model never sees padding on the right, and finds packed sequences only if it has no mask.
    if causal and all(example["attention_mask"].all() for example in examples):
        del batch["attention_mask"]
    return batch


def batches(
    rows: Sequence[Mapping[str, Any]], tokens: int, causal: bool
) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
    """Batches of about `tokens` tokens, with the places of their rows. Like lengths go together."""
    examples = [_example(row, causal) for row in rows]
    order = sorted(range(len(examples)), key=lambda i: -len(examples[i]["input_ids"]))
    start = 0
    while start < len(order):
        places = order[start : start + max(1, tokens // len(examples[order[start]]["input_ids"]))]
        yield places, _collate([examples[i] for i in places], causal)
        start += len(places)
