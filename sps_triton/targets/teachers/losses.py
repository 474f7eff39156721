"""A model's loss: the one that it returns, or each example's, made without a batch's logits in float32."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import Module, functional

from ..source import IGNORED, ITEMS, Batch

# Logits that exist at one time: 256 MB in float32.
CHUNK = 2**26


def own_loss(output: object, batch: Batch) -> Tensor | None:
    """The loss in a forward's `output`, by the conventions of Transformers."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None and batch.get("labels") is not None and not hasattr(output, "loss"):
        first = output[0] if isinstance(output, tuple | list) and output else output
        loss = first if getattr(first, "ndim", None) == 0 else None
    return loss if isinstance(loss, Tensor) else None


def divides_by_items(model: Module, batch: Batch) -> bool:
    """Whether the model divides its loss by `num_items_in_batch`. T5, for one, accepts it and does not."""
    probe = dict(batch)
    for name in ("labels", "shift_labels"):  # a batch without labels would tell nothing
        if isinstance(labels := probe.get(name), Tensor):
            probe[name] = labels.masked_fill(labels == IGNORED, 0)
    counts = (torch.full_like(torch.as_tensor(batch[ITEMS]), count) for count in (1, 1024))
    with evaluating(model), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        few, many = (own_loss(model(**{**probe, ITEMS: count}), probe) for count in counts)
    if few is None or many is None:
        return False
    if not many.isfinite().all():
        raise ValueError(
            f"The first loss of this {type(model).__name__} is not finite: check its weights and inputs."
        )
    return not torch.allclose(few, many, rtol=0.05)


@contextmanager
def evaluating(model: Module) -> Iterator[None]:
    """Evaluation mode. Afterwards each module has its mode back, and what was trainable is again."""
    modes = {module: module.training for module in model.modules()}
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for module in modes:
        module.training = False
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
        for parameter in trainable:
            if not parameter.requires_grad:
                parameter.requires_grad_()


def cross_entropies(
    rows: Tensor, labels: Tensor, width: int, head: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """The sum for each example. `rows` are logits of `width` classes, or become them through `head`."""
    size = max(1, CHUNK // width)
    losses = []
    for chunk, wanted in zip(rows.flatten(0, -2).split(size), labels.flatten().split(size), strict=True):
        logits = (chunk if head is None else head(chunk)).float()
        losses.append(functional.cross_entropy(logits, wanted.to(logits.device), reduction="none"))
    return torch.cat(losses).view(len(labels), -1).sum(1)


def chunked_cross_entropies(model: Module, head: Module, inputs: Batch, labels: Tensor) -> Tensor | None:
    """The same, running the model's output layer `head` on a few positions at a time.

    None if the model goes on to cap or scale what that layer returns, as Gemma 2 does.
    """
    hidden: list[Tensor] = []
    results: list[tuple[Tensor, Tensor]] = []

    def keep_one_position(_: Module, args: tuple[Tensor]) -> Tensor:
        hidden.append(args[0])
        return args[0][:1, :1]

    def score(_: Module, args: object, logits: Tensor) -> Tensor:
        # The model gets logits that are exact in any type, and large enough to show a cap.
        pattern = (torch.arange(logits.shape[-1], device=logits.device) % 128).to(logits).expand_as(logits)
        results.append((cross_entropies(hidden.pop(), labels, logits.shape[-1], head.forward), pattern))
        return pattern.clone()

    # Between the hooks of ZeRO-3 or FSDP, the layer's weight is gathered.
    with head.register_forward_pre_hook(keep_one_position), head.register_forward_hook(score, prepend=True):
        logits = model(**inputs).logits
    return results[0][0] if len(results) == 1 and torch.equal(logits, results[0][1].to(logits)) else None
