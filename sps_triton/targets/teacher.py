"""A frozen model whose loss on each batch is the target."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .loading import load, on_every_rank
from .own_loss import divides_by_items, own_loss
from .source import ITEMS, Batch, LossSource, divided
from .token_losses import IGNORED, CausalLosses, cross_entropies, scored_labels
from .vocabulary import Vocabulary, transformers_model

# Keywords that shape the student's output, in Transformers, TRL and Liger.
_STUDENTS_OWN = ("output_", "return_", "use_cache", "logits_to_keep", "skip_logits", "fused_lm_head", ITEMS)
_HALF = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Placement:
    """How the student computes, as its host tells it."""

    dtype: torch.dtype | None
    place: Callable[[Module], Module]
    """Moves or shards a model, and returns the module to call."""
    broadcasts: bool = False
    """Whether `place` gives the first rank's weights to ranks that have loaded none."""


class Teacher(LossSource):
    """Runs a frozen model on the student's batches, and gives its loss as their target.

    Args:
        model: a module that returns its loss, or the Hub name or folder of a Transformers model. A name is
            loaded at the first batch, and never runs code that came with the model.
        dtype: what it computes in: by default what the student computes in.
        options: go to `from_pretrained`, such as `revision` or `device_map`.
    """

    def __init__(
        self, model: Module | str | os.PathLike[str], *, dtype: torch.dtype | None = None, **options: Any
    ) -> None:
        if not isinstance(model, Module | str | os.PathLike):
            raise TypeError(f"Teacher takes a model, a Hub name or a folder, not a {type(model).__name__}.")
        if isinstance(model, Module) and options:
            raise TypeError(f"{', '.join(options)} would go to from_pretrained, but this teacher is loaded.")
        self.given = model if isinstance(model, Module) else os.fspath(model)
        self.placement: Placement | None = None
        """Set by a host's adapter. Without one the teacher goes to the device of its first batch."""
        self._dtype = dtype
        self._options = options
        self._model: Module | None = None
        self.vocabulary = Vocabulary()
        self._causal_losses: CausalLosses | None = None
        self._placed = False
        self._divides: bool | None = None

    def __repr__(self) -> str:
        return f"Teacher({repr(self.given) if isinstance(self.given, str) else type(self.given).__name__})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy is not bound to a student, and loads a name again."""
        return vars(Teacher(self.given, dtype=self._dtype, **self._options))

    @property
    def model(self) -> Module:
        """The module to call: loaded, frozen, and placed like the student."""
        if self._model is None:
            model = self.given
            if not isinstance(model, Module):
                with nullcontext() if self.placement and self.placement.broadcasts else on_every_rank():
                    model = load(model, self._compute_dtype(), self._options)
            self._model = model.eval().requires_grad_(False)
            self.vocabulary = Vocabulary.of(model)
            if self.vocabulary.causal:
                self._causal_losses = CausalLosses(transformers_model(model), self.vocabulary.size)
        if self.placement is not None and not self._placed:
            self._model, self._placed = self.placement.place(self._model), True
        return self._model

    def copies(self, devices: Sequence[torch.device] | None, most: int) -> list["Teacher"]:
        """One loaded teacher on each device: by default on every GPU, unless this one has its place."""
        module = self.given if isinstance(self.given, Module) else None
        if devices is None and (
            self.placement or "device_map" in self._options or (module and _placed(module))
        ):
            teachers = [self]
        else:
            gpus = [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
            for device in devices or ():
                if device.type == "cuda" and (device.index or 0) >= len(gpus):
                    raise ValueError(f"There is no device {device}: this process sees {len(gpus)} GPUs.")
            teachers = []
            for i, device in enumerate((devices or gpus or [torch.device("cpu")])[:most]):
                if module is None:
                    options = {**self._options, "device_map": {"": device}}
                    teachers.append(Teacher(self.given, dtype=self._dtype, **options))
                else:
                    stays = i == 0 and all(p.device == device for p in module.parameters())
                    teachers.append(Teacher(module if stays else _copy_on(module, device), dtype=self._dtype))
        for teacher in teachers:
            _ = teacher.model
        return teachers

    def identity(self) -> object:
        """Changes when the teacher's losses may have changed."""
        if isinstance(self.given, Module):
            weights: object = [
                float(p.sum(dtype=torch.float32)) for p in self.given.parameters() if not p.is_meta
            ]
        elif (folder := Path(self.given)).is_dir():
            files = [path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin", ".json")]
            weights = sorted((path.name, path.stat().st_size, path.stat().st_mtime) for path in files)
        else:
            weights = self.given, self._options.get("revision")
        return weights, self._dtype

    def _compute_dtype(self) -> torch.dtype | None:
        return self._dtype or (self.placement.dtype if self.placement else None)

    @contextmanager
    def running(self, batch: Batch, student: Vocabulary | None = None) -> Iterator[dict[str, Any]]:
        """The context in which to call `model`. It gives the batch as the teacher needs it."""
        model = self.model
        if model.training:
            model.eval()
        if student is not None:
            self.vocabulary.require_same(student, repr(self))
        if batch.get("inputs_embeds") is not None:
            raise ValueError("A teacher cannot read the student's inputs_embeds: give it input_ids.")
        inputs = {name: value for name, value in batch.items() if not name.startswith(_STUDENTS_OWN)}
        tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        device = next(iter(tensors.values())).device
        if self.placement is None and device.type != "cpu":
            to_device(model, device)
        weight = next((p for p in model.parameters() if p.is_floating_point()), None)
        if weight is not None:
            device = device if weight.is_meta else weight.device
            for name, value in tensors.items():
                cast = value.is_floating_point() and "label" not in name
                inputs[name] = value.to(device, weight.dtype if cast else None)
        dtype = self._compute_dtype()
        with torch.no_grad(), torch.autocast(device.type, dtype, enabled=dtype in _HALF):
            yield self._within_vocabulary(inputs)

    def _within_vocabulary(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """An id past the embedding would end the job with a device-side assertion."""
        size, ids, mask = self.vocabulary.size, inputs.get("input_ids"), inputs.get("attention_mask")
        if self.vocabulary.causal is None or not size or ids is None:
            return inputs
        if isinstance(mask, Tensor) and mask.shape == ids.shape:
            # A padding token is often added to the student's tokenizer alone.
            ids = inputs["input_ids"] = ids.masked_fill((mask == 0) & (ids >= size), 0)
        labels = inputs.get("labels")
        largest = int(ids.max() if labels is None else torch.maximum(ids.max(), labels.max()))
        if largest >= size:
            raise ValueError(
                f"The batch holds token {largest}, and {self!r} knows only {size} tokens: it has another "
                "tokenizer, or tokens were added to the student's. Choose a teacher that knows them all."
            )
        return inputs

    def loss(self, batch: Batch, student: Vocabulary | None = None) -> Tensor:
        with self.running(batch, student) as inputs:
            if self._causal_losses is None:
                return self._own_loss(inputs, batch)
            total = self._example_losses(inputs).sum()
            return divided(total, scored_labels(inputs, causal=True).ne(IGNORED).sum(), batch)

    def example_losses(self, batch: Batch) -> Tensor:
        """The sum of each example's token losses."""
        with self.running(batch) as inputs:
            return self._example_losses(inputs)

    def _example_losses(self, inputs: dict[str, Any]) -> Tensor:
        labels = inputs.get("labels", inputs.get("shift_labels"))
        if labels is None:
            raise ValueError(f"{self!r} has no loss on a batch without labels: it holds {', '.join(inputs)}.")
        if self._causal_losses is None:
            logits = self.model(**inputs).logits
            return cross_entropies(logits, labels, logits.shape[-1])
        if "input_ids" in inputs and labels.shape != inputs["input_ids"].shape:
            raise ValueError(
                f"{self!r} is a language model, but the labels have shape {tuple(labels.shape)} and not one "
                "for each token: choose a teacher that was trained on the student's task."
            )
        return self._causal_losses(self.model, {**inputs, "use_cache": False, "return_dict": True})

    def _own_loss(self, inputs: dict[str, Any], batch: Batch) -> Tensor:
        items = batch.get(ITEMS)
        extra = {} if items is None else {ITEMS: items.sum() if isinstance(items, Tensor) else items}
        if extra and self._divides is None:
            self._divides = divides_by_items(self.model, {**inputs, **extra})
        loss = own_loss(self.model(**inputs, **(extra if self._divides else {})), inputs)
        if loss is None:
            raise ValueError(
                f"{self!r} returned no loss for a batch of {', '.join(inputs)}: give the batch its labels, "
                "or pass the target yourself with sps_triton.set_target(opt, value)."
            )
        if not extra or self._divides:
            return loss.float()
        count = inputs["labels"].ne(IGNORED).sum()
        return divided(torch.where(count > 0, loss.float() * count, 0.0), count, batch)


def to_device(model: Module, device: torch.device) -> Module:
    """Move a model from the CPU. One that was put on a device, or spread over several, stays there."""
    return model if _placed(model) else model.to(device)


def _placed(model: Module) -> bool:
    return hasattr(model, "hf_device_map") or not all(p.is_cpu for p in model.parameters())


def _copy_on(model: Module, device: torch.device) -> Module:
    """Without a second copy on the device that it is on."""
    moved = {
        id(p): torch.nn.Parameter(p.detach().to(device), requires_grad=False) for p in model.parameters()
    }
    return copy.deepcopy(model, moved).to(device)
