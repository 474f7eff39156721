"""Each example's summed cross-entropy, without ever holding a batch's logits in float32."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional

from .source import Batch

IGNORED = -100
# Logits that exist at one time: 256 MB in float32.
CHUNK = 2**26


def scored_labels(batch: Batch, causal: bool) -> Tensor:
    """The label that each position's logits are compared with."""
    if causal and batch.get("shift_labels") is not None:
        return batch["shift_labels"]
    labels = batch["labels"]
    return functional.pad(labels[..., 1:], (0, 1), value=IGNORED) if causal else labels


def cross_entropies(rows: Tensor, labels: Tensor, width: int, head: Any = None) -> Tensor:
    """The sum for each example. `rows` are logits of `width` classes, or become them through `head`."""
    size = max(1, CHUNK // width)
    losses = []
    for chunk, wanted in zip(rows.flatten(0, -2).split(size), labels.flatten().split(size), strict=True):
        logits = (chunk if head is None else head(chunk)).float()
        losses.append(functional.cross_entropy(logits, wanted.to(logits.device), reduction="none"))
    return torch.cat(losses).view(len(labels), -1).sum(1)


class CausalLosses:
    """Runs a decoder's output layer on a few positions at a time.

    A model that goes on to cap or scale what that layer returns, as Gemma 2 does, makes its logits whole.
    """

    def __init__(self, model: Any, width: int) -> None:
        config = model.config.get_text_config(decoder=True)
        # Rotary positions go on past the trained length, and a table of positions ends there.
        rotary = getattr(config, "rope_parameters", None)
        self._longest = None if rotary else getattr(config, "max_position_embeddings", None)
        self._head = model.get_output_embeddings()
        self._width = width
        self._chunked: bool | None = None

    def __call__(self, model: Module, batch: Batch) -> Tensor:
        labels = scored_labels(batch, causal=True)
        if self._longest and labels.shape[-1] > self._longest > 0:
            positions = batch.get("position_ids")
            length = labels.shape[-1] if positions is None else int(positions.max()) + 1
            if length > self._longest:
                raise ValueError(
                    f"The batch has sequences of {length} tokens, and the teacher reads at most "
                    f"{self._longest}: shorten them, or choose a teacher with a longer context."
                )
        inputs = {name: value for name, value in batch.items() if name not in ("labels", "shift_labels")}
        sums = None if self._chunked is False else self._in_chunks(model, inputs, labels)
        return cross_entropies(model(**inputs).logits, labels, self._width) if sums is None else sums

    def _in_chunks(self, model: Module, inputs: Batch, labels: Tensor) -> Tensor | None:
        head, results = self._head, []
        original, patched = head.forward, "forward" in vars(head)

        def forward(hidden: Tensor) -> Tensor:
            results.append(cross_entropies(hidden, labels, self._width, original))
            return self._pattern(hidden)

        # Inside the layer's own call, ZeRO-3 and FSDP have gathered its weight.
        head.forward = forward
        try:
            logits = model(**inputs).logits
        finally:
            head.forward = original
            if not patched:
                del head.forward
        if self._chunked is None:
            self._chunked = len(results) == 1 and torch.equal(logits, self._pattern(logits))
        return results[0] if self._chunked else None

    def _pattern(self, like: Tensor) -> Tensor:
        """One position's worth of logits, exact in any type and large enough to show a cap."""
        return (torch.arange(self._width, device=like.device) % 128).to(like.dtype).view(1, 1, -1)
