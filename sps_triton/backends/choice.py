"""Which backend runs on which device. A compiler is imported only once it is chosen."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Literal

import torch

from ..kernels.table import Signature
from .interface import Bucket, ScalarStage, Shards
from .torch_backend import TorchBucket, TorchScalars

Backend = Literal["auto", "triton", "numba", "torch"]


@cache
def _installed(package: str) -> bool:
    return find_spec(package) is not None


def resolve(backend: Backend, device: torch.device) -> Backend:
    """The backend that runs on `device`. One that was asked for by name and cannot is an error."""
    if backend == "auto":
        fastest: Backend = "triton" if device.type == "cuda" else "numba" if device.type == "cpu" else "torch"
        return fastest if _installed(fastest) else "torch"
    if not _installed(backend):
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
    return backend


def bucket_type(backend: Backend, signature: Signature) -> Callable[[Shards, list[int], Signature], Bucket]:
    if backend == "triton":
        from .triton_backend import TritonBucket

        return TritonBucket
    # Numba has no half-precision type.
    if backend == "numba" and torch.float16 not in (signature.x, signature.g):
        from .numba_backend import NumbaBucket

        return NumbaBucket
    return TorchBucket


def scalar_device(device: torch.device) -> torch.device:
    """Where the float64 scalars live for tensors on `device`. Other accelerators may have no float64."""
    return device if device.type == "cuda" else torch.device("cpu")


def scalar_stage(backend: Backend, device: torch.device) -> ScalarStage:
    if resolve(backend, device) == "triton":
        from .triton_backend import TritonScalars

        return TritonScalars()
    return TorchScalars()
