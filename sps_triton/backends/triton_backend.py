"""Launches the Triton kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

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

_TYPES = {
    getattr(torch, name): getattr(tl, name) for name in ("int8", "float16", "bfloat16", "float32", "float64")
}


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


# In the sweep of benchmarks/speed/tune.py on an H200 these are within 4% of the best shape for each rule
# and type, but for the reduce of SPS in bfloat16, at 8%.
REDUCE = Tuning(warps=4, vectors=2, blocks=8, programs=8192)
UPDATE = Tuning(warps=4, vectors=2, blocks=4, programs=65536)


class _Launch:
    """A kernel with its constants, for arguments whose types and alignment stay the same.

    Triton would find the compiled variant anew for each call, which takes longer than the launch.
    """

    def __init__(self, kernel: JITFunction, programs: int, device: torch.device, **constants: object) -> None:
        self._kernel, self._grid, self._device = kernel, (programs, 1, 1), device
        # Triton's default for fused multiply-adds changes between versions.
        self._constants = constants | {"LAYOUT": LAYOUT, "enable_fp_fusion": True}
        self._last = [self._constants[name] for name in kernel.arg_names if name in self._constants]
        self._compiled: Callable[..., None] | None = None

    def __call__(self, *arguments: object) -> None:
        # Triton launches on the current device, whichever its arguments are on.
        if self._device.index is not None and self._device.index != torch.cuda.current_device():
            with torch.cuda.device(self._device):
                self(*arguments)
        elif self._compiled is not None:
            self._compiled(*arguments, *self._last)
        elif (compiled := self._kernel[self._grid](*arguments, **self._constants)) is not None:
            self._compiled = compiled[self._grid]  # the interpreter has none


class TritonBucket(TableBucket):
    """A `Bucket` of two launches."""

    def __init__(self, shards: Shards, members: list[int], signature: Signature) -> None:
        super().__init__(shards, members, signature)
        measured, kept = signature.states
        self._reduce, programs = self._pass(
            reduce_kernel, REDUCE, [signature.g], measured, TERMS=translate(signature.terms)
        )
        self._partials = self.rows.new_empty(programs, PARTIAL_WIDTH, dtype=torch.float64)
        self._update, _ = self._pass(
            update_kernel,
            UPDATE,
            [signature.x, signature.g],
            kept,
            X=_TYPES[signature.x],
            X_STORAGE=storage(signature.x),
            STATE_STORAGE=storage(signature.state),
            UPDATE=translate(signature.direction.update),
        )

    def _pass(
        self, kernel: JITFunction, tuning: Tuning, dtypes: list[torch.dtype], states: int, **constants: object
    ) -> tuple[Callable[..., None], int]:
        """The launch over arrays of `dtypes` and as many `states`, and the number of its programs."""
        signature = self.signature
        # One vector length for all arrays: otherwise Triton moves values between threads to mix them.
        vector = 16 // max(dtype.itemsize for dtype in dtypes + [signature.state] * states)
        block = 32 * tuning.warps * tuning.vectors * vector
        work, chunk = grid(self.sizes, self.device, unit=block * tuning.blocks, most=tuning.programs)
        constants |= {
            "G": _TYPES[signature.g],
            "STATE": _TYPES[signature.state],
            "REAL": _TYPES[signature.real],
        }
        constants |= {"STATES": states, "BLOCK": block, "VECTOR": vector, "num_warps": tuning.warps}
        # Each element of a masked tile has its own 64-bit addresses, so a wider one spills.
        constants["TILE"] = 64 * tuning.warps
        launch = _Launch(
            kernel, len(work), self.device, PREPARE=translate(signature.direction.prepare), **constants
        )
        return partial(launch, work, self.rows, chunk), len(work)

    def reduce(self, shards: Shards, settings: Tensor, tracker: Tensor) -> Tensor:
        self._reduce(self.gradients, settings, tracker, self._partials)
        return self._partials

    def update(self, shards: Shards, settings: Tensor, tracker: Tensor) -> None:
        self._update(self.gradients, settings, tracker)


def scalar_stage(rule: Rule, normalised: bool) -> ScalarStage:
    """As one program."""
    constants = {"CHOOSE": translate(rule.choose), "WIDTH": len(rule.state), "NORMALISED": normalised}

    @cache
    def launch(device: torch.device, collect: bool, decide: bool, *_: torch.dtype) -> _Launch:
        return _Launch(
            step_size_kernel, 1, device, DECIDE=decide, num_warps=16 if collect else 1, **constants
        )

    def run(
        partials: Tensor | None, losses: Losses, sums: Tensor, settings: Tensor, tracker: Tensor, decide: bool
    ) -> None:
        kernel = launch(
            tracker.device, partials is not None, decide, losses.values.dtype, losses.targets.dtype
        )
        kernel(partials, 0 if partials is None else partials.shape[0], *losses, sums, settings, tracker)

    return run
