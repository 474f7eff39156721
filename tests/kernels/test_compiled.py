"""Compiles, for real cards, the very specialisations that a step launches. No card is needed."""

import re
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from sps_triton import SPS, SPSIMA, SPSAdam
from tests.launch import on_ranks
from tests.problems import give_gradients, parameters

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "sm_100": ("cuda", 100, 32)}
TARGETS["gfx942"] = ("hip", "gfx942", 64)
EVERYWHERE = [(SPSAdam, torch.float32, None), (SPSAdam, torch.bfloat16, None), (SPS, torch.float32, None)]
EVERYWHERE += [(SPSAdam, torch.float32, torch.int8)]
PUBLISHED = [
    (SPSAdam, torch.float32, torch.float32),
    (SPSIMA, torch.bfloat16, None),
    (SPSAdam, torch.bfloat16, torch.int8),
]
ON_SM_90 = [
    *PUBLISHED,
    (SPS, torch.bfloat16, None),
    (SPSIMA, torch.float32, None),
    (SPSAdam, torch.float32, torch.bfloat16),
    (SPSAdam, torch.float16, None),
    (SPSAdam, torch.float64, None),
]


class Driver:
    """Stands in for a card's driver as far as compiling needs one."""

    def __init__(self, name):
        self.name = name

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget(*TARGETS[self.name])

    def get_current_device(self):
        return self.name

    def get_current_stream(self, device):
        return 0


def dump(kernel, *options):
    from triton import knobs

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(kernel.asm["cubin"])
        return subprocess.check_output([knobs.nvidia.cuobjdump.path, *options, path], text=True)


def code_of(kernel, target):
    if target == "gfx942":
        return kernel.asm["hsaco"]
    return kernel.asm["ttir"] + dump(kernel, "-sass") + dump(kernel, "-res-usage")


def compile_all():
    import triton

    from sps_triton.backends import choice, plan
    from sps_triton.kernels.triton_symmetric import symmetric_product

    compiled = []
    run = triton.JITFunction.run
    triton.JITFunction.run = lambda *a, **k: compiled.append(run(*a, **{**k, "warmup": True}))
    choice.resolve = plan.resolve = lambda backend, device: "triton"

    results, products = {}, {}
    for target in TARGETS:
        triton.runtime.driver.set_active(Driver(target))
        for case in EVERYWHERE + ON_SM_90 * (target == "sm_90"):
            params = parameters((5000,), dtype=case[1])
            give_gradients(params)
            optimizer = case[0](params, state_dtype=case[2], safeguard=case not in PUBLISHED)
            optimizer.step(loss=torch.tensor(1.0))
            sums = torch.zeros(32, dtype=torch.float64)
            scalars = choice.scalar_stage("auto", sums.device, optimizer.tracker.rule, True)
            scalars(None, optimizer.window.losses(sums.device), sums, sums, sums, True)
            results[target, case] = [(kernel.name, code_of(kernel, target)) for kernel in compiled]
            compiled.clear()
        for x in (wide := torch.zeros(2, 1024, 2048, dtype=torch.bfloat16), wide.mT.contiguous().mT):
            symmetric_product(x, x.mT, None if x is wide else x[:, :, :1024].contiguous(), 0.5, 0.5)
        products[target] = [code_of(kernel, target) for kernel in compiled]
        compiled.clear()
    return results, products


@pytest.fixture(scope="module")
def everything():
    return on_ranks(compile_all, 1)[0]


@pytest.fixture(scope="module")
def kernels(everything):
    return everything[0]


def test_the_symmetric_product_is_pipelined_on_the_matrix_units_and_spills_nothing(everything):
    assert all(len(codes) == 2 and all(codes) for codes in everything[1].values())
    for target, instruction in {"sm_80": "HMMA", "sm_90": "HGMMA"}.items():
        for code in everything[1][target]:
            assert instruction in code and "LDGSTS" in code and re.search(r"STACK:0\b", code), target


def nvidia(kernels):
    return [(key, *kernel) for key, each in kernels.items() if key[0] != "gfx942" for kernel in each]


def test_a_step_compiles_for_every_card(kernels):
    assert {target for target, _ in kernels} == set(TARGETS)
    for each in kernels.values():
        assert [name for name, code in each if code] == [
            "reduce_kernel",
            "step_size_kernel",
            "update_kernel",
            "step_size_kernel",
        ]


def test_the_passes_move_128_bits_at_a_time(kernels):
    for key, name, code in nvidia(kernels):
        if name != "step_size_kernel":
            assert re.search(r"LDG\.E\S*\.128", code), (key, name)
        if name == "update_kernel":
            assert re.search(r"STG\.E\S*\.128", code), key


def test_no_kernel_spills(kernels):
    for key, name, code in nvidia(kernels):
        assert "STACK:0 " in code and not re.search(r"\b(STL|LDL)\b", code), (key, name)


def test_no_constant_of_the_step_size_passes_through_fp32(kernels):
    """The interpreter would not show it. Such a constant is an fp32 number with a long decimal form."""
    for _, name, code in nvidia(kernels):
        if name == "step_size_kernel":
            constants = [float(text) for text in re.findall(r"constant (-?\d\.[\de+-]+) : f64", code, re.I)]
            assert constants
            assert not [c for c in constants if float(torch.tensor(c)) == c and float(f"{c:.7g}") != c]
