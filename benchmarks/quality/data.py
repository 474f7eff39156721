"""Public data as tensors. Every loader returns its training rows, then its validation rows."""

import re
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

Rows = tuple[Tensor, ...]
Split = tuple[Rows, Rows]

SHAKESPEARE = "tinyshakespeare.txt"
WIKITEXT = "wikitext2-test.txt"


def existing(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing: docs/results.md lists the data files and their sources.")
    return path


def read_text(path: Path) -> str:
    return existing(path).read_text(encoding="utf-8")


def shuffled_split(*columns: Tensor, validation: int) -> Split:
    order = torch.randperm(len(columns[0]), generator=torch.Generator().manual_seed(0))
    return tuple(c[order[validation:]] for c in columns), tuple(c[order[:validation]] for c in columns)


def vocabulary(split: Split) -> int:
    return 1 + max(int(rows[0].max()) for rows in split)


def windows(ids: Tensor, context: int) -> Tensor:
    """Rows of context + 1 tokens that predict every token once."""
    return ids.unfold(0, context + 1, context)


def text_split(ids: Tensor, context: int) -> Split:
    """Windows of a text, of which about 25,000 tokens, and at most a tenth, are kept for validation."""
    if len(ids) <= 100 * context:
        raise ValueError(f"The text has {len(ids)} tokens: pass one of more than {100 * context}.")
    rows = windows(ids, context)
    return shuffled_split(rows, validation=min(24576 // context, len(rows) // 10))


def character_ids(text: str) -> Tensor:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).long().unique(return_inverse=True)[1]


@cache
def characters(path: Path, context: int) -> Split:
    return text_split(character_ids(read_text(path)), context)


@cache
def articles(path: Path, classes: int, words: int) -> tuple[list[str], Tensor]:
    """Passages of WikiText's longest articles, each labelled with the article that it comes from."""
    bodies = re.split(r"\n = [^=\n]+ = \n", read_text(path).replace("<unk>", ""))
    longest = [body.split() for body in sorted(bodies, key=len, reverse=True)[:classes]]
    passages = [
        (" ".join(body[start : start + words]), label)
        for label, body in enumerate(longest)
        for start in range(0, len(body) - words, words)
    ]
    return [text for text, _ in passages], torch.tensor([label for _, label in passages])


@cache
def digits() -> Split:
    """The UCI handwritten digits, each placed at 16 random offsets of a noisy 12×12 canvas."""
    from sklearn.datasets import load_digits

    generator = torch.Generator().manual_seed(0)

    def scatter(images: Tensor, labels: Tensor) -> Rows:
        shifts = F.pad(images, (4, 4, 4, 4)).unfold(1, 12, 1).unfold(2, 12, 1).flatten(1, 2)
        source = torch.arange(len(images)).repeat(16)
        placed = shifts[source, torch.randint(25, source.shape, generator=generator)]
        return (placed + 0.3 * torch.randn(placed.shape, generator=generator))[:, None], labels[source]

    loaded = load_digits()
    images, labels = torch.tensor(loaded.images).float() / 16, torch.tensor(loaded.target)
    train, valid = shuffled_split(images, labels, validation=300)
    return scatter(*train), scatter(*valid)


def photograph(name: str) -> Tensor:
    from sklearn.datasets import load_sample_image

    return torch.tensor(load_sample_image(name)).float() / 255


@cache
def pixels() -> Split:
    """A photograph as a regression from random Fourier features of a pixel's position to its colour."""
    image = photograph("china.jpg")[::2, ::2]
    position = torch.cartesian_prod(*(torch.linspace(0, 1, size) for size in image.shape[:2]))
    phase = position @ (25 * torch.randn(2, 24, generator=torch.Generator().manual_seed(0)))
    return shuffled_split(torch.cat([phase.sin(), phase.cos()], 1), image.flatten(0, 1), validation=8192)


@cache
def noisy_patches() -> Split:
    clean = photograph("flower.jpg").unfold(0, 12, 6).unfold(1, 12, 6).flatten(0, 1) - 0.5
    noise = 0.2 * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    return shuffled_split(clean + noise, clean, validation=1024)
