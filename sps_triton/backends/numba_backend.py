"""Runs the Numba loops."""

import torch
from numba import config
from numba.core.codegen import get_host_cpu_features
from torch import Tensor

from ..formulas.records import PARTIAL_WIDTH
from ..kernels.numba_passes import compile_passes
from ..kernels.table import Signature, grid
from .interface import Shards, TableBucket
from .threads import ready_threads

CHUNK = 1 << 15

# For an x86 CPU without these instructions LLVM would call a function that Numba does not have.
CONVERTS_FLOAT16 = "-f16c" not in get_host_cpu_features() and not config.CPU_NAME


class NumbaBucket(TableBucket):
    """A `Bucket` of two loops, on as many threads as torch has."""

    def __init__(self, shards: Shards, members: list[int], signature: Signature) -> None:
        super().__init__(shards, members, signature)
        work, chunk = grid(self.sizes, self.device, unit=CHUNK, most=4096)
        self._partials = self.rows.new_empty(len(work), PARTIAL_WIDTH, dtype=torch.float64)
        # Waking the threads takes longer than stepping so few weights.
        self._small = sum(self.sizes) <= CHUNK
        self._fixed = work.numpy(), self.rows.numpy(), chunk, self._partials.numpy()

    def _run(self, loop: int, settings: Tensor, tracker: Tensor) -> None:
        threads = 1 if self._small else ready_threads()
        loops = compile_passes(self.signature, parallel=threads > 1)
        loops[loop](*self._fixed, threads, self.gradients.numpy(), (settings.numpy(), tracker.numpy()))

    def reduce(self, shards: Shards, settings: Tensor, tracker: Tensor) -> Tensor:
        self._run(0, settings, tracker)
        return self._partials

    def update(self, shards: Shards, settings: Tensor, tracker: Tensor) -> None:
        self._run(1, settings, tracker)
