"""Whether the installed packages are supported, and Triton can build what it needs."""

import sysconfig
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import torch

from ..backends.choice import c_compiler
from ..hosts import registry
from . import Finding, Kind

# pip holds NumPy and wrapt to theirs.
FLOORS = {**registry.FLOORS, "triton": "3.6", "numba": "0.68"}


def versions() -> dict[str, str]:
    """By the name that is imported, because the ROCm build of torch brings Triton under another."""
    providers = metadata.packages_distributions()
    return {package: metadata.version(providers[package][0]) for package in FLOORS if package in providers}


def requirement(package: str) -> str:
    return f"{package}>={FLOORS[package]}"


def _toolchain(if_missing: Kind) -> Iterator[Finding]:
    try:
        yield "ok", f"C compiler {c_compiler()}"
    except RuntimeError as error:
        yield if_missing, str(error)
    if not (header := Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")).is_file():
        yield (
            if_missing,
            f"there is no {header}, which Triton needs on each GPU node: install Python's headers "
            "(python3-dev or python3-devel).",
        )


def check(*, needs_deepspeed: bool) -> Iterator[Finding]:
    found = versions()
    for package, version in found.items():
        if registry.release(version) >= registry.release(FLOORS[package]):
            yield "ok", f"{package} {version}"
        else:
            yield "problem", f"{package} {version} is too old: pip install '{requirement(package)}'"
    if needs_deepspeed and "deepspeed" not in found:
        yield "problem", f"deepspeed is not installed: pip install '{requirement('deepspeed')}'"
    if "numba" not in found:
        yield "note", "Numba is not installed, so steps on a CPU, as under offload, will be slower."
    for_gpus = bool(torch.version.cuda or torch.version.hip)
    if not for_gpus:
        yield "note", "this build of torch has neither CUDA nor ROCm."
    if "triton" in found:
        yield from _toolchain("problem" if for_gpus else "note")
    elif for_gpus:
        yield "note", "Triton is not installed, so steps on a GPU will take the slower torch backend."
