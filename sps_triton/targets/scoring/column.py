"""Teacher losses that were stored in the data set, and the record that each example has of them."""

from typing import Literal

import torch
from torch import Tensor

from ..source import IGNORED, Batch, LossSource, divided, scored_labels
from ..vocabulary import EXACT, Vocabulary

DEFAULT_NAME = "teacher_loss"

# A record is a list of float32, which passes through any collator that stacks what it does not know.
# Its first number is the format: a change to the others needs a new one.
FORMAT = 1
_FORMAT, _LOSS, _COUNT, _CHECKSUM, _CAUSAL, _SIZE, _FINGERPRINT = range(WIDTH := 7)


def _label_figures(labels: Tensor) -> Tensor:
    """The count and the sum of each example's labels. Both add up when a collator joins examples."""
    labels = labels.reshape(len(labels), -1)
    scored = labels != IGNORED
    return torch.stack([scored.sum(1), (labels * scored).sum(1) % EXACT], dim=1)


def records(losses: Tensor, batch: Batch, teacher: Vocabulary) -> Tensor:
    """One row for each example of `batch`, whose summed token losses are `losses`."""
    rows = torch.empty(len(losses), WIDTH, dtype=torch.float32)
    rows[:, _FORMAT] = FORMAT
    rows[:, _LOSS] = losses
    rows[:, [_COUNT, _CHECKSUM]] = _label_figures(scored_labels(batch, bool(teacher.causal))).to(rows)
    rows[:, _CAUSAL:] = torch.tensor([bool(teacher.causal), teacher.size, teacher.fingerprint])
    return rows


class Column(LossSource):
    """Reads each batch's target from a column of the data set.

    Args:
        name: the column's.
        units: for a plain column of losses, whether each is the "mean" or the "sum" over its example's
            labels. Leave it out for the column that `sps-triton score` writes.
    """

    units: Literal["mean", "sum"] | None = None

    def __init__(self, name: str = DEFAULT_NAME, *, units: Literal["mean", "sum"] | None = None) -> None:
        if not (isinstance(name, str) and name):
            raise TypeError(f"Column takes the name of a data set's column, not {name!r}.")
        if units not in (None, "mean", "sum"):
            raise ValueError(
                f'units={units!r} is not valid: a loss is the "mean" or the "sum" over its labels.'
            )
        self.name, self.units = name, units

    def __repr__(self) -> str:
        return f"Column({self.name!r}{f', units={self.units!r}' * bool(self.units)})"

    def missing(self, where: str, present: object) -> ValueError:
        return ValueError(
            f"The target is {self!r}, but {where} has no such column, only {present}. Add it with "
            "`sps-triton score`, after any packing, and keep it in every batch and in the call of the model."
        )

    def loss(self, batch: Batch, student: Vocabulary | None = None) -> Tensor:
        if batch.get(self.name) is None:
            raise self.missing("this batch", list(batch))
        rows = self._numbers(batch[self.name])
        if self.units is not None:
            return self._plain_loss(rows, batch, student)
        if batch.get("labels") is None:
            raise ValueError(f"{self!r} is checked against the batch's labels, and this batch has none.")
        self._check_format(rows)
        for causal, size, fingerprint in set(map(tuple, rows[:, _CAUSAL:].long().tolist())):
            teacher = Vocabulary(size, fingerprint, bool(causal))
            teacher.require_same(student or Vocabulary(), f"the teacher that scored {self!r}")
        labels = scored_labels(batch, bool(rows[0, _CAUSAL]))
        count, checksum = _label_figures(labels).sum(0).tolist()
        total, scored_count, scored_checksum = rows[:, _LOSS : _CHECKSUM + 1].sum(0).tolist()
        if count != scored_count or (checksum - scored_checksum) % EXACT:
            change = f"{count} labels where {scored_count:.0f} were" if count != scored_count else None
            raise ValueError(
                f"The labels changed after {self!r} was scored: this batch has "
                f"{change or 'other labels than those that were'} scored. Tokenise, truncate, pack and mask "
                "first, store the labels in the data set, and then score. A collator may only pad "
                "on the right."
            )
        return divided(torch.tensor(total, dtype=torch.float32, device=labels.device), count, batch)

    def _plain_loss(self, losses: Tensor, batch: Batch, student: Vocabulary | None) -> Tensor:
        if not losses.numel() or losses.shape[1:] not in ((), (1,)):
            raise ValueError(
                f"{self!r} must hold one number for each example. For a column that `sps-triton score` "
                "wrote, leave units out."
            )
        losses, device = losses.flatten(), torch.device("cpu")
        counts = torch.ones_like(losses)
        if (labels := batch.get("labels")) is not None:
            causal = labels.ndim > 1 and (student is None or bool(student.causal))
            scored, device = scored_labels(batch, causal) != IGNORED, labels.device
            counts = scored.reshape(len(scored), -1).sum(1).cpu()
        if self.units == "mean":
            if len(counts) != len(losses):
                raise ValueError(
                    f"{self!r} has {len(losses)} losses for {len(counts)} rows of labels, so it cannot be "
                    'weighted. With a collator that joins examples, store sums and pass units="sum".'
                )
            losses = torch.where(counts > 0, losses * counts, 0.0)
        if not losses.isfinite().all():
            raise ValueError(f"{self!r} holds a loss that is not finite: mend that example, or take it out.")
        return divided(losses.sum().to(device, torch.float32), int(counts.sum()), batch)

    def _numbers(self, stored: object) -> Tensor:
        if isinstance(stored, list) and stored and isinstance(stored[0], Tensor):
            stored = torch.stack(stored, dim=1)  # torch's default collator transposes lists
        if isinstance(stored, Tensor) and stored.dtype == torch.int32:
            stored = stored.view(torch.float32)  # the Trainer carries the bits, which it would cast as floats
        if isinstance(stored, Tensor) and stored.dtype in (torch.bfloat16, torch.float16):
            raise ValueError(f"{self!r} was cast to {stored.dtype}, which ruins it: leave it in float32.")
        try:
            return torch.as_tensor(stored).to("cpu", torch.float64)
        except (TypeError, ValueError, RuntimeError):
            return torch.empty(0)

    def _check_format(self, rows: Tensor) -> None:
        formats = set(rows[:, _FORMAT].tolist()) if rows.ndim == 2 and rows.numel() else {0.0}
        if all(value > FORMAT and value.is_integer() for value in formats):
            raise ValueError(
                f"{self!r} has format {max(formats):.0f}, and this version of sps-triton reads format "
                f"{FORMAT}: update sps-triton."
            )
        if formats != {FORMAT} or rows.shape[1] != WIDTH:
            raise ValueError(
                f"{self!r} does not hold what `sps-triton score` writes, which is {WIDTH} numbers for each "
                f"example (this batch has shape {tuple(rows.shape)}). Score the data set, after any packing. "
                'For losses of your own, say what each is over its labels: units="mean" or units="sum".'
            )
