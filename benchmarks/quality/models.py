"""The small networks that the benchmarks train."""

import math
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

type Init = Literal["gpt2", "torch", "fan-in"]


def initialise[M: nn.Module](model: M, init: Init) -> M:
    """torch's own, or zero biases and normal weights: of deviation 0.02, or of variance 1 / fan-in."""
    for layer in model.modules() if init != "torch" else ():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Embedding):
            nn.init.normal_(layer.weight, std=0.02 if init == "gpt2" else layer.weight[0].numel() ** -0.5)
            if (bias := getattr(layer, "bias", None)) is not None:
                nn.init.zeros_(bias)
    return model


def rotated(x: Tensor) -> Tensor:
    """Rotary position embedding, of (..., position, channel)."""
    half = x.shape[-1] // 2
    position, channel = (torch.arange(count, device=x.device) for count in (x.shape[-2], half))
    angle = position[:, None] * 1e4 ** -(channel / half)
    cos, sin = angle.cos().to(x), angle.sin().to(x)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Block(nn.Module):
    def __init__(self, width: int, llama: bool) -> None:
        super().__init__()
        self.heads, self.llama = max(2, width // 64), llama
        norm, hidden = (nn.RMSNorm, 8 * width // 3) if llama else (nn.LayerNorm, 4 * width)
        self.attention_norm, self.mlp_norm = norm(width), norm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=not llama)
        self.attention_out = nn.Linear(width, width, bias=not llama)
        self.mlp_in = nn.Linear(width, hidden * (1 + llama), bias=not llama)
        self.mlp_out = nn.Linear(hidden, width, bias=not llama)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = (each.transpose(1, 2) for each in qkv.unbind(2))
        if self.llama:
            q, k = rotated(q), rotated(k)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        hidden = self.mlp_in(self.mlp_norm(x))
        if self.llama:
            gate, value = hidden.chunk(2, -1)
            return x + self.mlp_out(F.silu(gate) * value)
        return x + self.mlp_out(F.gelu(hidden))


class GPT(nn.Module):
    """A pre-norm decoder: GPT-2's, or Llama's with RMSNorm, rotary positions, SwiGLU and no biases."""

    def __init__(
        self,
        vocabulary: int,
        context: int,
        width: int,
        layers: int,
        init: Init = "gpt2",
        llama: bool = False,
        tied: bool = False,
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = None if llama else nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, llama) for _ in range(layers)))
        self.norm = (nn.RMSNorm if llama else nn.LayerNorm)(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        initialise(self, init)
        for name, weight in self.named_parameters():
            if init == "gpt2" and not llama and name.endswith("_out.weight"):
                weight.data /= math.sqrt(2 * layers)
        if tied:
            self.tokens.weight = self.head.weight

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids)
        if self.positions is not None:
            x = x + self.positions.weight[: ids.shape[1]]
        # As large models are trained. Below this width the casts cost more than they save.
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.shape[-1] >= 64):
            x = self.blocks(x)
        return self.head(self.norm(x))


def mlp(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def convnet(width: int, depth: int, normed: bool, classes: int = 10) -> nn.Sequential:
    """For 12 × 12 images. The first and the last convolution halve them."""
    layers: list[nn.Module] = []
    for i, (ins, outs) in enumerate(pairwise([1, *[width] * (depth - 1), 2 * width])):
        layers.append(nn.Conv2d(ins, outs, 3, stride=2 if i in (0, depth - 1) else 1, padding=1))
        layers += [nn.GroupNorm(4, outs), nn.ReLU()] if normed else [nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2 * width * 9, classes))


def denoiser(width: int, depth: int, normed: bool) -> nn.Sequential:
    layers: list[nn.Module] = []
    for ins, outs in pairwise([3, *[width] * depth]):
        layers.append(nn.Conv2d(ins, outs, 3, padding=1))
        layers += [nn.GroupNorm(4, outs), nn.SiLU()] if normed else [nn.SiLU()]
    return nn.Sequential(*layers, nn.Conv2d(width, 3, 3, padding=1))


class LowRank(nn.Module):
    """LoRA beside a frozen layer, initialised as PEFT does, with α twice the rank."""

    def __init__(self, base: nn.Linear | nn.Conv2d, rank: int) -> None:
        super().__init__()
        self.base = base
        outs, ins = base.weight.shape[:2]
        if isinstance(base, nn.Linear):
            down: nn.Module = nn.Linear(ins, rank, bias=False)
            up: nn.Linear | nn.Conv2d = nn.Linear(rank, outs, bias=False)
        else:
            down = nn.Conv2d(ins, rank, 3, base.stride[0], padding=1, bias=False)
            up = nn.Conv2d(rank, outs, 1, bias=False)
        nn.init.zeros_(up.weight)
        self.adapter = nn.Sequential(down, up)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + 2 * self.adapter(x)


def with_lora[M: nn.Module](model: M, rank: int) -> M:
    for parent in list(model.requires_grad_(False).modules()):
        for name, layer in list(parent.named_children()):
            if isinstance(layer, nn.Linear | nn.Conv2d) and name != "head":
                setattr(parent, name, LowRank(layer, rank))
    return model


def with_new_head[M: nn.Module](model: M) -> M:
    """Draw the last layer again, in torch's way, and untie it."""
    head = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]
    head.weight = nn.Parameter(head.weight.detach().clone())
    head.reset_parameters()
    return model


def next_token_loss(model: nn.Module, windows: Tensor, reduction: str = "mean") -> Tensor:
    output = model(windows[:, :-1])
    logits = output if torch.is_tensor(output) else output.logits
    return F.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten(), reduction=reduction)
