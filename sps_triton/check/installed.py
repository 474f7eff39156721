"""Whether the installed packages are supported, and Triton can build what it needs."""

import re
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import torch

from ..backends.choice import c_compiler
from ..hosts import registry
from .finding import NOTE, OK, PROBLEM, Finding

# pip holds NumPy, Numba and wrapt to theirs.
FLOORS = {**registry.FLOORS, "triton": "3.6"}


def versions() -> dict[str, str]:
    """By the name that is imported, because the ROCm build of torch brings Triton under another."""
    providers = metadata.packages_distributions()
    return {package: metadata.version(providers[package][0]) for package in FLOORS if package in providers}


def requirement(package: str) -> str:
    return f"{package}>={FLOORS[package]}"


def _release(version: str) -> tuple[int, ...]:
    """Only the leading numbers count: the torch of a vendor's container is 2.13.0a0+1a2b3c."""
    return tuple(map(int, re.findall(r"\d+", re.split(r"[^\d.]", version)[0])))


def _judge(package: str, version: str) -> Finding:
    if _release(version) >= _release(FLOORS[package]):
        return Finding(OK, f"{package} {version}")
    return Finding(PROBLEM, f"{package} {version} is too old: pip install '{requirement(package)}'")


def _toolchain(if_missing: str) -> Iterator[Finding]:
    try:
        yield Finding(OK, f"C compiler {c_compiler()}")
    except RuntimeError as error:
        yield Finding(if_missing, str(error))
    if not (header := Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")).is_file():
        yield Finding(
            if_missing,
            f"there is no {header}, which Triton needs on each GPU node: install Python's headers "
            "(python3-dev or python3-devel).",
        )


def check(*, needs_deepspeed: bool) -> Iterator[Finding]:
    found = versions()
    yield from (_judge(package, version) for package, version in found.items())
    if needs_deepspeed and "deepspeed" not in found:
        yield Finding(PROBLEM, f"deepspeed is not installed: pip install '{requirement('deepspeed')}'")
    for_gpus = bool(torch.version.cuda or torch.version.hip)
    if not for_gpus:
        yield Finding(NOTE, "this build of torch has neither CUDA nor ROCm.")
    if "triton" in found:
        yield from _toolchain(PROBLEM if for_gpus else NOTE)
    elif for_gpus:
        yield Finding(NOTE, "Triton is not installed, so steps on a GPU will take the slower torch backend.")
