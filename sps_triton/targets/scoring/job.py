"""Adds a teacher's losses to a data set, as the column that `Column` reads."""

import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.nn import Module

from ..teachers.losses import evaluating
from ..teachers.teacher import Teacher
from ..vocabulary import Tokenizer
from . import text, workers
from .column import DEFAULT_NAME, FORMAT, WIDTH, Column
from .parts import Block, Parts

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict

type Data = Dataset | DatasetDict

BATCH_TOKENS = 8192
# A block is the work that an interruption can lose, and one file until the job ends.
_SMALLEST_BLOCK, _MOST_BLOCKS = 64, 16384


def score(
    dataset: Data,
    teacher: Teacher | Module | str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    column: str = DEFAULT_NAME,
    batch_tokens: int = BATCH_TOKENS,
    devices: Sequence[str | torch.device] | None = None,
    shard: tuple[int, int] = (0, 1),
    tokenizer: Tokenizer | None = None,
    text_column: str = text.DEFAULT_COLUMN,
    max_length: int | None = None,
) -> Data | None:
    """A copy of `dataset` with the teacher's losses, or None while other shards are unfinished.

    Args:
        dataset: a `datasets.Dataset` or `DatasetDict` of text, or of tokens that are cut, packed and masked.
        teacher: a `Teacher`, or what one takes. One with a `device_map` is spread as that says.
        output: a new folder to save the result in. With it, an interrupted call resumes.
        devices: each gets a copy of the teacher and a share of the work. By default, all GPUs.
        shard: (i, n) does the i-th of n shares, from 0. Whichever finishes last writes the output.
        tokenizer: the student's, so that a teacher with another is refused before the work.
        text_column: is tokenised where there are no "input_ids", by default with the teacher's tokenizer.
        max_length: cuts each text after this many tokens.
    """
    import datasets

    source = teacher if isinstance(teacher, Teacher) else Teacher(teacher)
    named = isinstance(dataset, Mapping)
    splits = list(dataset.values()) if named else [dataset]
    _check(splits, Column(column).name)
    if not 0 <= shard[0] < shard[1]:
        raise ValueError(f"There is no shard {shard[0]}/{shard[1]}: i/n counts i from 0 to n - 1.")
    if output is None and shard[1] > 1:
        raise ValueError("Shards meet in the output folder: give output= too.")
    if batch_tokens < 1:
        raise ValueError(f"batch_tokens={batch_tokens} is not valid: it must be at least 1.")
    folder = None if output is None else _outside(output, splits)
    splits = _with_tokens(splits, source, tokenizer, text_column, max_length)
    if not any(map(len, splits)):
        raise ValueError("The data set has no examples: check the filter or the split that made it.")
    # The blocks do not depend on the number of shards or devices, so a job may resume with others.
    size = max(_SMALLEST_BLOCK, math.ceil(sum(map(len, splits)) / _MOST_BLOCKS))
    blocks = [
        Block(i, at, min(at + size, n)) for i, n in enumerate(map(len, splits)) for at in range(0, n, size)
    ]

    def run(scored: Parts | dict[Block, np.ndarray]) -> Data | None:
        if todo := [block for block in blocks[shard[0] :: shard[1]] if block not in scored]:
            # A module that scores may be trained next.
            with evaluating(teacher) if isinstance(teacher, Module) else nullcontext():
                teachers = list(islice(workers.copies(source, devices), len(todo)))
                workers.check(teachers[0], splits, tokenizer)
                workers.run(teachers, splits, todo, batch_tokens, scored)
        if not all(block in scored for block in blocks):
            return None
        done = [
            _with_column(s, column, [scored[b] for b in blocks if b.split == i]) for i, s in enumerate(splits)
        ]
        return datasets.DatasetDict(zip(dataset, done, strict=True)) if named else done[0]

    if folder is None:
        return run({})
    job = repr((FORMAT, [(split._fingerprint, len(split)) for split in splits], source.identity(), column))
    parts = Parts(folder, _digest(job.encode()))
    if not parts.finished():
        try:
            parts.folder.mkdir(parents=True, exist_ok=True)
            if (result := run(parts)) is None:
                return datasets.load_from_disk(parts.output) if parts.finished() else None
            # Left to itself, datasets saves an empty split in no file, and then cannot load it.
            empty = {name: 1 for name, split in result.items() if not len(split)} if named else None
            parts.publish(partial(result.save_to_disk, num_shards=empty))
        except OSError:
            if not parts.finished():  # otherwise another job got there first, and has removed the blocks
                raise
    parts.clean_up()
    return datasets.load_from_disk(parts.output)


def _check(splits: Sequence["Dataset"], column: str) -> None:
    import datasets

    for split in splits:
        if not isinstance(split, datasets.Dataset):
            raise TypeError(f"score takes a datasets.Dataset or DatasetDict, not a {type(split).__name__}.")
        if column in split.column_names:
            raise ValueError(f"The data set already has a column {column!r}: choose another name.")


def _with_tokens(
    splits: list["Dataset"], teacher: Teacher, tokenizer: object, column: str, max_length: int | None
) -> list["Dataset"]:
    plain = [len(split) > 0 and "input_ids" not in split.column_names for split in splits]
    if max_length is not None and (max_length < 2 or not any(plain)):
        raise ValueError(f"max_length={max_length} is not valid: it is for text alone, and at least 2.")
    if any(plain) and tokenizer is None:
        tokenizer = teacher.tokenizer()
    return [
        text.tokenised(split, tokenizer, column, max_length) if is_text else split
        for split, is_text in zip(splits, plain, strict=True)
    ]


def _outside(output: str | os.PathLike[str], splits: Sequence["Dataset"]) -> Path:
    path = Path(output).expanduser().resolve()
    for folder in {Path(file["filename"]).resolve().parent for split in splits for file in split.cache_files}:
        if folder.is_relative_to(path) or path.is_relative_to(folder):
            raise ValueError(f"The output {path} overlaps the input in {folder}: choose a folder outside it.")
    return path


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _with_column(split: "Dataset", column: str, records: Sequence[np.ndarray]) -> "Dataset":
    import pyarrow

    values = np.concatenate([np.empty(0, np.float32), *(block.ravel() for block in records)])
    # Left to itself, datasets would pickle the whole column to name the result.
    name = _digest(f"{split._fingerprint} {column}".encode() + values.tobytes())
    rows = pyarrow.FixedSizeListArray.from_arrays(values, WIDTH)
    return split.add_column(column, rows, new_fingerprint=name)
