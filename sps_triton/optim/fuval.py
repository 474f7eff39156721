"""FUVAL (Garrigos, Gower and Schaipp, arXiv 2307.14528): a Polyak step that learns each sample's target."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from ..backends.interface import Shards
from ..backends.torch_backend import readable
from ..directions import sgd
from ..engine.options import BatchTarget, Options
from ..engine.window import Scalar
from ..formulas.records import read_move, read_run
from ..rules import fuval
from ..sharding import Ranks
from .base import PolyakOptimizer


class FUVAL(PolyakOptimizer):
    """Keeps a target sᵢ for each sample. With s their mean over the global batch:

    τ = min(c, [f − s + δ]₊ / (δ + λ‖g‖²)),  x ← x − γλτ·g,  sᵢ ← sᵢ + γδ(τ − 1) for each i in the batch

    Args:
        num_samples: the size of the data set.
        lr: γ.
        weight_step: λ.
        target_step: δ, in units of the loss.
        target: where every sᵢ starts.
        max_step: λc. The rest are those of `PolyakOptimizer`, but there is no safeguard.
    """

    RULE = UNGUARDED = fuval.RULE
    DIRECTION = sgd.DIRECTION
    OWN_OPTIONS = (*PolyakOptimizer.OWN_OPTIONS, "num_samples", "weight_step", "target_step")

    def __init__(
        self,
        params: ParamsT,
        num_samples: int,
        lr: float | Tensor = 1.0,
        *,
        weight_step: float = 0.5,
        target_step: float = 0.5,
        **options: Unpack[Options],
    ) -> None:
        start = options.get("target", 0.0)
        if options.setdefault("safeguard", False) or isinstance(start, BatchTarget):
            raise ValueError(
                "FUVAL learns its own targets, so it takes no safeguard, Teacher or Column: remove the "
                "argument, or use SPS."
            )
        self.num_samples, self.weight_step, self.target_step = num_samples, weight_step, target_step
        super().__init__(params, lr, {}, **options)
        self.sample_targets = torch.full((num_samples,), start, dtype=torch.float64, device="cpu")
        """sᵢ for each sample, the same on every rank."""

    def _start(self) -> None:
        super()._start()
        self._index: Tensor | None = None
        self._written: object = None

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Any] | None = None,
        *,
        loss: Scalar | None = None,
        index: int | Sequence[int] | Tensor | None = None,
    ) -> Any:
        """Step as `PolyakOptimizer` does. `index` holds the data set's rows behind this rank's loss."""
        self._index = None if index is None else self._rows(index)
        try:
            return super().step(closure, loss=loss)
        finally:
            self._index = None

    def _rows(self, index: int | Sequence[int] | Tensor) -> Tensor:
        rows = torch.as_tensor(index).flatten()
        if not len(rows) or rows.is_floating_point() or rows.dtype == torch.bool:
            raise ValueError(f"index={index!r} must be the batch's row numbers: one integer or more.")
        # On an accelerator this would wait for the device, where indexing makes the same check.
        if rows.is_cpu and not 0 <= rows.min() <= rows.max() < self.num_samples:
            raise ValueError(
                f"index spans {int(rows.min())} to {int(rows.max())}, but num_samples={self.num_samples}: "
                "pass row numbers of the whole data set, counted from 0."
            )
        return rows.long()

    def take_step(self, shards: Shards, ranks: Ranks, **how: Any) -> None:
        if self._index is None:
            raise RuntimeError(
                "FUVAL keeps a target for each sample, so it needs the batch's row numbers: call "
                "step(loss=loss, index=rows). In a host that calls step() itself, use SPS or SPSAdam."
            )
        if self.window.has_targets:
            raise RuntimeError("FUVAL learns its own targets: remove target= and set_target(), or use SPS.")
        device = self.scalar_device(shards)
        targets = self.sample_targets = self.sample_targets.to(device)
        rows = self._index.to(device, non_blocking=self._index.is_cpu)
        batch: Tensor | slice = rows
        drawn: Tensor | bool = True
        if ranks.size == 1:
            mean = targets.index_select(0, rows).mean()
        else:
            # A weight for every sample has one shape on all ranks, whatever their batches' sizes.
            share = targets.new_full(rows.shape, 1 / (ranks.size * len(rows)))
            weights = torch.zeros_like(targets).index_add_(0, rows, share)
            ranks.add_up(weights)
            mean, batch, drawn = weights @ targets, slice(None), weights > 0
        tracker = self.tracker
        options = {"slack": self.target_step, "damping": self.target_step / self.weight_step}
        tracker.follow(self.param_groups)
        if self._written != (options, tracker.loads):
            tracker.replace(tracker.values() | options)
            self._written = options, tracker.loads
        super().take_step(shards, ranks, target=mean, **how)
        scalars = readable(tracker.buffer)
        warmup_steps = self.param_groups[0]["warmup_steps"] or 0
        targets[batch] += (
            fuval.target_change(read_move(scalars), read_run(scalars), warmup_steps, **options) * drawn
        )

    def state_dict(self) -> StateDict:
        """That of `PolyakOptimizer`, and `sample_targets`."""
        return {**super().state_dict(), "sample_targets": self.sample_targets}

    def load_state_dict(self, state_dict: StateDict) -> None:
        self.tracker.check(state_dict["param_groups"][0])
        saved = state_dict.get("sample_targets")
        if not isinstance(saved, Tensor) or saved.shape != self.sample_targets.shape:
            raise ValueError(
                f"This optimizer state does not hold sample_targets for num_samples={self.num_samples}: load "
                "all of FUVAL's state_dict(), from a run on the same data set."
            )
        super().load_state_dict(state_dict)
        self.sample_targets.copy_(saved)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "sample_targets": self.sample_targets}
