"""Launches the Triton kernels."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from ..formulas.records import PARTIAL_WIDTH
from ..kernels.table import Signature, storage
from ..kernels.triton_dialect import LAYOUT, translate
from ..kernels.triton_passes import reduce_kernel, update_kernel
from ..kernels.triton_step_size import step_size_kernel
from ..rules.rule import Rule
from .interface import Losses, Shards, TableBucket

_TYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}

# For every launch. Triton's default for fused multiply-adds changes between versions.
_ALWAYS = {"LAYOUT": LAYOUT, "enable_fp_fusion": True}


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The shape of one pass."""

    warps: int
    vectors: int
    """128-bit loads of each array that a thread has in flight."""
    blocks: int
    """The fewest blocks in a chunk."""
    programs: int
    """Chunks grow so that there are no more than this, and the table does not grow with the model."""

    def launch_options(self, *dtypes: torch.dtype) -> dict[str, int]:
        # One vector length for all arrays: otherwise Triton moves values between threads to mix them.
        vector = 16 // max(dtype.itemsize for dtype in dtypes)
        return {"VECTOR": vector, "BLOCK": 32 * self.warps * self.vectors * vector, "num_warps": self.warps}


# In the sweep of benchmarks/speed/tune.py on an H200 these are within 4% of the best shape for each rule
# and type, but for the reduce of SPS in bfloat16, at 8%.
REDUCE = Tuning(warps=4, vectors=2, blocks=8, programs=8192)
UPDATE = Tuning(warps=4, vectors=2, blocks=4, programs=65536)


def _on(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device, whichever its arguments are on."""
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if elsewhere else nullcontext()


class TritonBucket(TableBucket):
    """A `Bucket` of two launches."""

    def __init__(self, shards: Shards, members: list[int], signature: Signature) -> None:
        super().__init__(shards, members, signature)
        shared = {
            "G": _TYPES[signature.g],
            "STATE": _TYPES[signature.state],
            "REAL": _TYPES[signature.real],
            "PREPARE": translate(signature.direction.prepare),
            **_ALWAYS,
        }
        state, (measured, kept) = [signature.state], signature.states
        self._reduce_options = {
            **shared,
            **REDUCE.launch_options(signature.g, *state * measured),
            "STATES": measured,
            "TERMS": translate(signature.terms),
        }
        self._update_options = {
            **shared,
            **UPDATE.launch_options(signature.x, signature.g, *state * kept),
            "X": _TYPES[signature.x],
            "X_STORAGE": storage(signature.x),
            "STATE_STORAGE": storage(signature.state),
            "STATES": kept,
            "UPDATE": translate(signature.direction.update),
        }
        table = self.table
        self._reduce_grid = table.grid(
            unit=self._reduce_options["BLOCK"] * REDUCE.blocks, most=REDUCE.programs
        )
        self._update_grid = table.grid(
            unit=self._update_options["BLOCK"] * UPDATE.blocks, most=UPDATE.programs
        )
        self._partials = table.rows.new_empty(self._reduce_grid.programs, PARTIAL_WIDTH, dtype=torch.float64)

    def reduce(self, shards: Shards, addresses: list[int], settings: Tensor, tracker: Tensor) -> Tensor:
        self.point_at(addresses)
        table, grid = self.table, self._reduce_grid
        with _on(self.device):
            reduce_kernel[(grid.programs,)](
                grid.work, table.rows, table.gradients, settings, tracker, self._partials, grid.chunk,
                **self._reduce_options,
            )  # fmt: skip
        return self._partials

    def update(self, shards: Shards, settings: Tensor, tracker: Tensor) -> None:
        table, grid = self.table, self._update_grid
        with _on(self.device):
            update_kernel[(grid.programs,)](
                grid.work, table.rows, table.gradients, settings, tracker, grid.chunk, **self._update_options
            )


class TritonScalars:
    """The `ScalarStage` as one program."""

    def __init__(self, rule: Rule, normalised: bool) -> None:
        self._options = {"CHOOSE": translate(rule.choose), "WIDTH": len(rule.state), "NORMALISED": normalised}
        self._options |= _ALWAYS

    def collect(
        self, partials: Tensor, losses: Losses, sums: Tensor, settings: Tensor, tracker: Tensor, decide: bool
    ) -> None:
        with _on(tracker.device):
            step_size_kernel[(1,)](
                partials, len(partials), losses.values, losses.targets, losses.count, sums, settings, tracker,
                COLLECT=True, DECIDE=decide, ROWS=2048, num_warps=16, **self._options,
            )  # fmt: skip

    def decide(self, sums: Tensor, settings: Tensor, tracker: Tensor) -> None:
        with _on(tracker.device):
            step_size_kernel[(1,)](
                sums, 0, sums, sums, 0, sums, settings, tracker,
                COLLECT=False, DECIDE=True, ROWS=1, num_warps=1, **self._options,
            )  # fmt: skip
