"""Stands in for a card, so that Triton compiles for it and does all of a launch's work but the last call."""

from collections.abc import Callable

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "sm_100": ("cuda", 100, 32)}
TARGETS["gfx942"] = ("hip", "gfx942", 64)


class Driver:
    def __init__(self, name: str) -> None:
        self.name = name

    def get_current_target(self) -> object:
        from triton.backends.compiler import GPUTarget

        return GPUTarget(*TARGETS[self.name])

    def get_current_device(self) -> str:
        return self.name

    def get_current_stream(self, device: str) -> int:
        return 0


def pretend(target: str, launch: Callable[..., None]) -> None:
    """Send CPU tensors to Triton from now on. `launch` gets a kernel and its launcher's arguments."""
    import triton
    from triton.compiler import CompiledKernel

    from sps_triton.backends import choice, plan

    def load(kernel: CompiledKernel) -> None:
        kernel._run = lambda *arguments: launch(kernel, *arguments)

    CompiledKernel._init_handles = load
    choice.resolve = plan.resolve = lambda backend, device: "triton"
    triton.runtime.driver.set_active(Driver(target))
