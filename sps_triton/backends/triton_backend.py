"""Launches the Triton kernels."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor
from triton import JITFunction

from ..formulas.records import PARTIAL_WIDTH
from ..kernels.table import Signature, grid, storage
from ..kernels.triton_dialect import LAYOUT, translate
from ..kernels.triton_passes import reduce_kernel, update_kernel
from ..kernels.triton_step_size import step_size_kernel
from ..rules.rule import Rule
from .interface import Losses, ScalarStage, Shards, TableBucket

_TYPES = {getattr(torch, name): getattr(tl, name) for name in ("float16", "bfloat16", "float32", "float64")}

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

    def grid(self, bucket: TableBucket, block: int) -> tuple[Tensor, int]:
        return grid(bucket.sizes, bucket.device, unit=block * self.blocks, most=self.programs)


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
        self._reduce_grid = REDUCE.grid(self, self._reduce_options["BLOCK"])
        self._update_grid = UPDATE.grid(self, self._update_options["BLOCK"])
        self._partials = self.rows.new_empty(len(self._reduce_grid[0]), PARTIAL_WIDTH, dtype=torch.float64)

    def _launch(
        self, kernel: JITFunction, cut: tuple[Tensor, int], *buffers: Tensor, **options: object
    ) -> None:
        work, chunk = cut
        with _on(self.device):
            kernel[(len(work),)](work, self.rows, self.gradients, chunk, *buffers, **options)

    def reduce(self, shards: Shards, addresses: list[int], settings: Tensor, tracker: Tensor) -> Tensor:
        self.point_at(addresses)
        self._launch(
            reduce_kernel, self._reduce_grid, settings, tracker, self._partials, **self._reduce_options
        )
        return self._partials

    def update(self, shards: Shards, settings: Tensor, tracker: Tensor) -> None:
        self._launch(update_kernel, self._update_grid, settings, tracker, **self._update_options)


def scalar_stage(rule: Rule, normalised: bool) -> ScalarStage:
    """As one program."""
    options = {
        "CHOOSE": translate(rule.choose),
        "WIDTH": len(rule.state),
        "NORMALISED": normalised,
        **_ALWAYS,
    }

    def run(
        partials: Tensor | None, losses: Losses, sums: Tensor, settings: Tensor, tracker: Tensor, decide: bool
    ) -> None:
        rows = 0 if partials is None else len(partials)
        with _on(tracker.device):
            step_size_kernel[(1,)](
                partials,
                rows,
                *losses,
                sums,
                settings,
                tracker,
                decide,
                num_warps=16 if rows else 1,
                **options,
            )

    return run
