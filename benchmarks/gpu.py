"""On a GPU: test the kernels and the optimizers, then time them. It needs no install and no network."""

import os
import subprocess
import sys
from pathlib import Path

import torch

TESTS = ["tests/gpu", "tests/backends", "tests/rules", "tests/optim"]


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit(
            "No GPU is visible to torch, so there is nothing to check here. `make test` runs without one."
        )
    workers = str(min(8, os.cpu_count() or 1))
    # Arguments, such as --out, are the benchmark's.
    for command in (["pytest", "-q", "-n", workers, *TESTS], ["benchmarks.speed", *sys.argv[1:]]):
        if code := subprocess.call([sys.executable, "-m", *command], cwd=Path(__file__).parents[1]):
            sys.exit(code)


if __name__ == "__main__":
    main()
