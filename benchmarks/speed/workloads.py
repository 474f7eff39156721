"""The shapes of real models' trained tensors. Nothing is downloaded."""

import random
from collections.abc import Callable
from typing import Any

import torch

Shapes = list[tuple[int, ...]]


def _shapes(model: str, config: str, **sizes: Any) -> Shapes:
    import transformers

    with torch.device("meta"):
        built = getattr(transformers, model)(getattr(transformers, config)(**sizes))
    return [tuple(parameter.shape) for parameter in built.parameters()]


def _llama(width: int, inner: int, layers: int, heads: int) -> Shapes:
    return _shapes(
        "LlamaModel",
        "LlamaConfig",
        vocab_size=128256,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
    )


def _lora(rank: int) -> Shapes:
    """An adapter on every projection of Llama 70B."""
    projections = [shape for shape in _llama(8192, 28672, 80, 64)[1:] if len(shape) == 2]
    return [shape for rows, columns in projections for shape in ((rank, columns), (rows, rank))]


def _odd(count: int) -> Shapes:
    draw = random.Random(0)
    return [(draw.randrange(1, 20000),) for _ in range(count)]


def _gpt2(width: int = 768) -> Shapes:
    """Written out, so that a sweep need not import Transformers."""
    sides = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    attention, output, up, down = ([shape, shape[1:]] for shape in sides)
    norm: Shapes = [(width,)] * 2
    return [(50257, width), (1024, width), *(norm + attention + output + norm + up + down) * 12, *norm]


WORKLOADS: dict[str, Callable[[], Shapes]] = {
    "gpt2": _gpt2,
    "llama-1b": lambda: _llama(2048, 8192, 16, 32),
    "resnet-50": lambda: _shapes("ResNetForImageClassification", "ResNetConfig", num_labels=1000),
    "lora": lambda: _lora(rank=2),
    # A 7B model's share on one of 64 ranks.
    "zero-shard": lambda: [(105_287_744,)],
    "odd-1000": lambda: _odd(1000),
    "odd-10000": lambda: _odd(10000),
    # So few weights that the time is Python's.
    "specks": lambda: [(16,)] * 1000,
}
WORKLOADS["misaligned"] = WORKLOADS["gpt2"]
# Their gradients are views of one buffer from its second element, as in a DDP bucket after an odd size.
MISALIGNED = {"misaligned"}

REPORTED = {
    "cuda": ["gpt2", "zero-shard", "misaligned", "odd-1000", "resnet-50", "lora", "llama-1b"],
    "cpu": ["gpt2", "zero-shard", "odd-1000"],
}
