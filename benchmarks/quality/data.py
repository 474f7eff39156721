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
# The printable ones, and one for all that come before the space.
CHARACTERS = 96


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
    return max(CHARACTERS, 1 + max(int(rows[0].max()) for rows in split))


def windows(ids: Tensor, context: int) -> Tensor:
    """Rows of context + 1 tokens that predict every token once."""
    return ids.unfold(0, context + 1, context)


def text_split(ids: Tensor, context: int) -> Split:
    """Windows of a text, of which about 16,000 tokens, and at most a tenth, are kept for validation."""
    if len(ids) <= 100 * context:
        raise ValueError(f"The text has {len(ids)} tokens: pass one of more than {100 * context}.")
    rows = windows(ids, context)
    return shuffled_split(rows, validation=min(16384 // context, len(rows) // 10))


def character_ids(text: str) -> Tensor:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).long().unique(return_inverse=True)[1]


@cache
def characters(path: Path, context: int) -> Split:
    """Windows of a text in ASCII, so that a model can go from one text to another."""
    ids = torch.frombuffer(bytearray(read_text(path).encode("ascii", "replace")), dtype=torch.uint8).long()
    return text_split((ids - 31).clamp(0, CHARACTERS - 1), context)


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
def digits(altered: bool = False) -> Split:
    """The UCI handwritten digits, each at many offsets of a noisy 12×12 canvas; or their mirror images."""
    from sklearn.datasets import load_digits

    generator = torch.Generator().manual_seed(int(altered))

    def scatter(images: Tensor, labels: Tensor, times: int) -> Rows:
        shifts = F.pad(images, (4, 4, 4, 4)).unfold(1, 12, 1).unfold(2, 12, 1).flatten(1, 2)
        source = torch.arange(len(images)).repeat(times)
        placed = shifts[source, torch.randint(25, source.shape, generator=generator)]
        return (placed + 0.4 * torch.randn(placed.shape, generator=generator))[:, None], labels[source]

    loaded = load_digits()
    images, labels = torch.tensor(loaded.images).float() / 16, torch.tensor(loaded.target)
    train, valid = shuffled_split(images.flip(2) if altered else images, labels, validation=300)
    return scatter(*train, 48), scatter(*valid, 16)


def photograph(name: str) -> Tensor:
    from sklearn.datasets import load_sample_image

    return torch.tensor(load_sample_image(name)).float() / 255


@cache
def pixels(altered: bool = False) -> Split:
    """A photograph as a regression from random Fourier features of a pixel's position to its colour."""
    image = photograph("china.jpg")[::2, ::2]
    image = image.flip(2).square() if altered else image
    position = torch.cartesian_prod(*(torch.linspace(0, 1, size) for size in image.shape[:2]))
    phase = position @ (25 * torch.randn(2, 24, generator=torch.Generator().manual_seed(0)))
    return shuffled_split(torch.cat([phase.sin(), phase.cos()], 1), image.flatten(0, 1), validation=8192)


@cache
def labelled_points(altered: bool = False) -> Split:
    """Points with labels that are drawn from a random network's output, or from that of a nearby one."""
    generator = torch.Generator().manual_seed(0)
    first, change, second = (
        torch.randn(size, generator=generator) for size in ((48, 24), (48, 24), (24, 10))
    )
    points = torch.randn(100_000, 48, generator=generator)
    logits = (points @ (first + 0.4 * altered * change) / 6).tanh() @ second
    return shuffled_split(
        points, logits.softmax(1).multinomial(1, generator=generator)[:, 0], validation=8192
    )


@cache
def noisy_patches(altered: bool = False) -> Split:
    """Patches of 8×8 pixels with noise, beside the clean ones; or of another photograph, with more noise."""
    name, level = ("china.jpg", 0.6) if altered else ("flower.jpg", 0.4)
    clean = 2 * photograph(name).unfold(0, 8, 3).unfold(1, 8, 3).flatten(0, 1) - 1
    noise = level * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    return shuffled_split(clean + noise, clean, validation=1024)
