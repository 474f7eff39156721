"""Which backend runs on which device. A compiler is imported only once it is chosen."""

import os
import shutil
import warnings
from functools import cache
from importlib.util import find_spec
from typing import Literal

import torch

from ..kernels.table import Signature
from ..rules.rule import Rule
from . import threads, torch_backend  # noqa: F401 (`threads` must see forks that come before the first step)
from .interface import Bucket, ScalarStage

Backend = Literal["auto", "triton", "numba", "torch"]

MANY_WEIGHTS = 1_000_000


def c_compiler() -> str:
    """The one that Triton will use, for a small module that it builds before its first launch."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    raise RuntimeError(
        f"There is no C compiler ({' or '.join(map(repr, names))}), which Triton needs on each GPU node: "
        'install gcc, load its module or set CC. backend="torch" needs none, and is much slower.'
    )


@cache
def resolve(backend: Backend, device: torch.device) -> Backend:
    """The backend that runs on `device`. One that was asked for by name and cannot is an error."""
    if backend == "auto":
        fastest: Backend = "triton" if device.type == "cuda" else "numba" if device.type == "cpu" else "torch"
        return resolve(fastest, device) if find_spec(fastest) else "torch"
    if not find_spec(backend):
        raise ImportError(f'backend="{backend}" is not installed: `pip install {backend}`, or use "auto".')
    runs_on = device.type
    if backend == "numba":
        runs_on = "cpu"
    elif backend == "triton":
        from triton import knobs

        runs_on = "cpu" if knobs.runtime.interpret else "cuda"
    if device.type != runs_on:
        raise ValueError(
            f'backend="{backend}" runs on {runs_on} tensors here, but a parameter is on {device}: use '
            'backend="auto". (With TRITON_INTERPRET=1 the Triton kernels run, slowly, on CPU tensors.)'
        )
    if (backend, runs_on) == ("triton", "cuda"):
        c_compiler()
    return backend


def miss_numba(weights: int) -> None:
    """It is an extra, since it holds NumPy back and a GPU has no use for it. `weights` are on the CPU."""
    if weights >= MANY_WEIGHTS and not find_spec("numba"):
        warnings.warn(
            "Weights on the CPU step several times slower without Numba: `pip install numba`, or pass "
            'backend="torch" to do without it.',
            stacklevel=1,
        )


def bucket_type(backend: Backend, signature: Signature) -> type[Bucket]:
    if backend == "triton":
        from .triton_backend import TritonBucket

        return TritonBucket
    if backend == "numba":
        from .numba_backend import CONVERTS_FLOAT16, NumbaBucket

        if CONVERTS_FLOAT16 or torch.float16 not in (signature.x, signature.g):
            return NumbaBucket
    return torch_backend.TorchBucket


def scalar_device(device: torch.device) -> torch.device:
    """Where the float64 scalars live for tensors on `device`. Other accelerators may have no float64."""
    return device if device.type == "cuda" else torch.device("cpu")


@cache
def scalar_stage(backend: Backend, device: torch.device, rule: Rule, normalised: bool) -> ScalarStage:
    if resolve(backend, device) == "triton":
        from . import triton_backend

        return triton_backend.scalar_stage(rule, normalised)
    return torch_backend.scalar_stage(rule, normalised)
