"""Turns the rows of a tokenised data set into a teacher's batches, and refuses those that are malformed."""

import reprlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..source import IGNORED, Batch

# These have one number for each token, as a causal model's labels do.
_ALIGNED = ("input_ids", "attention_mask", "position_ids", "token_type_ids")
COLUMNS = (*_ALIGNED, "decoder_input_ids", "decoder_attention_mask", "labels", "label", "seq_lengths")


def _numbers(name: str, value: object) -> Tensor:
    label = name.startswith("label")
    # A mask of floats is still a mask, but labels that are floats are not classes.
    kinds = {int, bool, float} if "mask" in name else {int, bool}
    values: list = value if isinstance(value, list) else [value] * label
    if not values or set(map(type, values)) - kinds or min(set(values) - {IGNORED * label}, default=0) < 0:
        raise ValueError(
            f'An example has "{name}": {reprlib.repr(value)}, and scoring needs one flat list of ids. A '
            "label may also be one class, or -100 for none; any other needs a live Teacher. Convert the "
            "column with dataset.map (json.loads reads a list that became text), or filter the example out."
        )
    return torch.tensor(value, dtype=torch.long)


def _example(row: Batch, causal: bool) -> dict[str, Tensor]:
    example = {
        name: _numbers(name, value) for name, value in row.items() if name != "label" or "labels" not in row
    }
    ids, lengths = example["input_ids"], example.pop("seq_lengths", None)
    if "label" in example:
        example["labels"] = example.pop("label")
    if lengths is not None:
        example["position_ids"] = torch.cat([torch.arange(length) for length in lengths.tolist()])
    mask = example.setdefault("attention_mask", torch.ones_like(ids))
    for name in example.keys() & {*_ALIGNED, *["labels"] * causal}:
        if example[name].shape != ids.shape:
            raise ValueError(
                f'An example has {len(ids)} tokens and {example[name].numel()} "{name}", and this teacher '
                "needs one for each: truncate and pack all columns alike, or choose a teacher for this task."
            )
    if "labels" not in example:
        if not causal:
            raise ValueError('This teacher is not a causal language model, so the data set needs "labels".')
        example["labels"] = ids.masked_fill(mask == 0, IGNORED)
    if lengths is not None:
        # As in TRL, no packed sequence is predicted from the one before it.
        example["labels"][example["position_ids"] == 0] = IGNORED
    return example


def batches(rows: Sequence[Batch], tokens: int, causal: bool) -> Iterator[tuple[list[int], Batch]]:
    """Batches of about `tokens` tokens, with the places of their rows. Like lengths go together."""
    examples = [_example(row, causal) for row in rows]
    order = sorted(range(len(examples)), key=lambda i: -len(examples[i]["input_ids"]))
    while order:
        size = max(1, tokens // len(examples[order[0]]["input_ids"]))
        places, order, batch = order[:size], order[size:], {}
        for name, first in examples[places[0]].items():
            values, padding = [examples[i][name] for i in places], IGNORED * (name == "labels")
            batch[name] = pad_sequence(values, True, padding) if first.ndim else torch.stack(values)
        # A causal model never sees padding on the right, and finds packed sequences only if it has no mask.
        if causal and all(examples[i]["attention_mask"].all() for i in places):
            del batch["attention_mask"]
        yield places, batch
