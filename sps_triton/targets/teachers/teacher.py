"""A frozen model whose loss on each batch is the target."""

import copy
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import Module

from ...sharding import is_dtensor
from ..source import IGNORED, ITEMS, Batch, LossSource, divided, scored_labels
from ..vocabulary import Tokenizer, Vocabulary, transformers_model
from .loading import load, load_tokenizer
from .losses import chunked_cross_entropies, cross_entropies, divides_by_items, own_loss
from .placement import Placement, placement_like

# Keywords that shape the student's output, in Transformers, TRL and Liger.
_STUDENTS_OWN = ("output_", "return_", "use_cache", "logits_to_keep", "skip_logits", "fused_lm_head", ITEMS)
# Attributes of a model that Accelerate, DeepSpeed or FSDP1 has spread over devices.
_SPREAD = ("hf_device_map", "zero_optimization_stage", "sharding_strategy")


class Teacher(LossSource):
    """Runs a frozen model on the student's batches, and gives its loss as their target.

    Args:
        model: a module that returns its loss, or the Hub name or folder of a Transformers model. A name is
            loaded at the first batch, and never runs code that came with the model.
        dtype: what it computes in: by default what the student computes in.
        options: go to `from_pretrained`, such as `revision` or `device_map`.
    """

    def __init__(
        self, model: Module | str | os.PathLike[str], *, dtype: torch.dtype | None = None, **options: object
    ) -> None:
        if not isinstance(model, Module | str | os.PathLike):
            raise TypeError(f"Teacher takes a model, a Hub name or a folder, not a {type(model).__name__}.")
        if isinstance(model, Module) and options:
            raise TypeError(f"{', '.join(options)} would go to from_pretrained, but this teacher is loaded.")
        self.given = model if isinstance(model, Module) else os.fspath(model)
        self._dtype, self._options = dtype, options
        # Whether its user has placed or sharded it.
        self._stays = any(options.get(name) is not None for name in ("device_map", "distributed_config"))
        if isinstance(model, Module):
            self._stays = any(hasattr(model, n) for n in _SPREAD) or any(map(is_dtensor, model.parameters()))
        self.vocabulary = Vocabulary()
        self._placement = Placement(dtype, None)
        self._model: Module | None = None
        self._placed = False
        self._chunks = True
        self._divides: bool | None = None

    def __repr__(self) -> str:
        return f"Teacher({repr(self.given) if isinstance(self.given, str) else type(self.given).__name__})"

    def __getstate__(self) -> dict[str, object]:
        """A copy is not bound to a student, and loads a name again."""
        return vars(Teacher(self.given, dtype=self._dtype, **self._options))

    def follow(self, student: Module, dtype: torch.dtype | None) -> None:
        """Compute where `student` does, and in `dtype` or else in the type of its weights."""
        if isinstance(self.given, Module) and set(self.given.parameters()) & set(student.parameters()):
            raise ValueError(
                "The teacher shares weights with the student, and freezing one would freeze the other: give "
                "Teacher a name, or a model that was loaded separately."
            )
        like = placement_like(student, self._dtype or dtype)
        self._placement = Placement(like.dtype, None) if self._stays else like

    @property
    def has_place(self) -> bool:
        """Whether its user or a student has decided where it computes."""
        moved = isinstance(self.given, Module) and not all(p.is_cpu for p in self.given.parameters())
        return moved or self._stays or self._placement.device is not None

    @property
    def model(self) -> Module:
        """The module to call: loaded, frozen, and placed like the student."""
        if self._model is None:
            model = self.given
            if isinstance(model, str):
                model = load(model, self._placement, self._options)
            self._model, self.vocabulary = model.eval().requires_grad_(False), Vocabulary.of(model)
        if self._placement.device and not self._placed:
            self._model, self._placed = self._placement.place(self._model), True
        return self._model

    def on(self, device: torch.device, *, share: bool) -> "Teacher":
        """This teacher on `device`. With `share`, a module that is there already is not copied."""
        if isinstance(model := self.given, str):
            return Teacher(model, dtype=self._dtype, **{**self._options, "device_map": {"": device}})
        if not (share and all(p.device == device for p in model.parameters())):
            # Given the moved weights, deepcopy makes no second copy on the device that they come from.
            moved = {id(p): torch.nn.Parameter(p.detach().to(device), False) for p in model.parameters()}
            model = copy.deepcopy(model, moved).to(device)
        return Teacher(model, dtype=self._dtype)

    def tokenizer(self) -> Tokenizer:
        name = self.given if isinstance(self.given, str) else getattr(self.given, "name_or_path", "")
        return load_tokenizer(name, self._options)

    def identity(self) -> object:
        """Changes when the teacher's losses may have changed."""
        if isinstance(self.given, Module):
            sums = [float(p.sum(dtype=torch.float32)) for p in self.given.parameters() if not p.is_meta]
            return sums, self._dtype
        folder = Path(self.given, str(self._options.get("subfolder") or ""))
        if not folder.is_dir():
            return (str(folder), self._options.get("revision")), self._dtype
        files = [path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin", ".json")]
        return sorted((path.name, path.stat().st_size, path.stat().st_mtime) for path in files), self._dtype

    @contextmanager
    def running(self, batch: Batch, student: Vocabulary | None = None) -> Iterator[Batch]:
        """The context in which to call `model`. It gives the batch as the teacher needs it."""
        if (model := self.model).training:
            model.eval()
        self.vocabulary.require_same(student or Vocabulary(), repr(self))
        if batch.get("inputs_embeds") is not None:
            raise ValueError("A teacher cannot read the student's inputs_embeds: give it input_ids.")
        inputs = {name: value for name, value in batch.items() if not name.startswith(_STUDENTS_OWN)}
        tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        device = next(iter(tensors.values())).device
        if not (self._placed or device.type == "cpu" or self._stays):
            Placement(None, device).place(model)  # with no student to follow, it follows its batch
        if (weight := next((p for p in model.parameters() if p.is_floating_point()), None)) is not None:
            # Offloaded weights are not on the device that computes.
            device = device if weight.is_meta or is_dtensor(weight) else weight.device
            for name, value in tensors.items():
                cast = value.is_floating_point() and "label" not in name
                inputs[name] = value.to(device, weight.dtype if cast else None)
        dtype = self._placement.dtype
        with torch.no_grad(), torch.autocast(device.type, dtype, dtype in (torch.bfloat16, torch.float16)):
            self._check_tokens(inputs)
            yield inputs

    def _check_tokens(self, inputs: dict[str, Tensor]) -> None:
        """An id past the embedding would end the job with a device-side assertion."""
        size, ids, mask = self.vocabulary.size, inputs.get("input_ids"), inputs.get("attention_mask")
        if not size or ids is None:
            return
        if isinstance(mask, Tensor) and mask.shape == ids.shape:
            # A padding token is often added to the student's tokenizer alone.
            ids = inputs["input_ids"] = ids.masked_fill((mask == 0) & (ids >= size), 0)
        labels = None if self.vocabulary.causal is None else inputs.get("labels")
        if (largest := int(ids.max() if labels is None else torch.maximum(ids.max(), labels.max()))) >= size:
            raise ValueError(
                f"The batch holds token {largest}, and {self!r} knows only {size} tokens: it has another "
                "tokenizer, or tokens were added to the student's. Choose a teacher that knows them all."
            )

    def loss(self, batch: Batch, student: Vocabulary | None = None) -> Tensor:
        with self.running(batch, student) as inputs:
            if self.vocabulary.causal:
                total = self._next_token_losses(inputs).sum()
                return divided(total, scored_labels(inputs, causal=True).ne(IGNORED).sum(), batch)
            counted = batch.get(ITEMS) is not None
            with_count = {**inputs, ITEMS: torch.as_tensor(batch[ITEMS]).sum()} if counted else inputs
            if counted and self._divides is None:
                self._divides = divides_by_items(self.model, with_count)
            loss = own_loss(self.model(**(with_count if self._divides else inputs)), inputs)
        if loss is None:
            raise ValueError(
                f"{self!r} returned no loss for a batch of {', '.join(inputs)}: give the batch its labels, "
                "or pass the target yourself with sps_triton.set_target(opt, value)."
            )
        if self._divides or not counted:
            return loss.float()
        count = inputs["labels"].ne(IGNORED).sum()
        return divided(torch.where(count > 0, loss.float() * count, 0.0), count, batch)

    def example_losses(self, batch: Batch) -> Tensor:
        """The sum of each example's token losses."""
        with self.running(batch) as inputs:
            if self.vocabulary.causal:
                return self._next_token_losses(inputs)
            classes = getattr(getattr(self.model, "config", None), "num_labels", math.inf)
            if self.vocabulary.causal is None and (label := int(inputs["labels"].max())) >= classes:
                raise ValueError(f"The data has label {label}, and {self!r} has {classes} classes.")
            logits = self.model(**inputs).logits
            return cross_entropies(logits, inputs["labels"], logits.shape[-1])

    def _next_token_losses(self, inputs: Batch) -> Tensor:
        labels = inputs.get("labels", inputs.get("shift_labels"))
        if labels is None:
            raise ValueError(f"{self!r} has no loss on a batch without labels: it holds {', '.join(inputs)}.")
        if "input_ids" in inputs and labels.shape != inputs["input_ids"].shape:
            raise ValueError(
                f"{self!r} is a language model, but the labels have shape {tuple(labels.shape)} and not one "
                "for each token: choose a teacher that was trained on the student's task."
            )
        inner, positions = transformers_model(self.model), inputs.get("position_ids")
        assert inner is not None
        config = inner.config.get_text_config(decoder=True)
        # Rotary positions go on past the trained length, and a table of positions ends there.
        rotary, longest = (getattr(config, n, 0) or 0 for n in ("rope_parameters", "max_position_embeddings"))
        length = labels.shape[-1] if rotary or positions is None else int(positions.max()) + 1
        if not rotary and 0 < longest < length:
            raise ValueError(
                f"The batch has sequences of {length} tokens, and the teacher reads at most "
                f"{longest}: shorten them, or choose a teacher with a longer context."
            )
        labels = scored_labels(inputs, causal=True)
        inputs = {name: value for name, value in inputs.items() if name not in ("labels", "shift_labels")}
        inputs |= {"use_cache": False, "return_dict": True}
        if self._chunks:
            sums = chunked_cross_entropies(self.model, inner.get_output_embeddings(), inputs, labels)
            if sums is not None:
                return sums
            self._chunks = False
        return cross_entropies(self.model(**inputs).logits, labels, self.vocabulary.size)
