"""Compiles, for real cards, the very specialisations that a step launches. No card is needed."""

import re
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from benchmarks.speed.stand_in import TARGETS, pretend
from sps_triton import SPS, SPSIMA, SPSAdam
from sps_triton.backends import choice
from sps_triton.backends.interface import Losses
from tests.launch import on_ranks
from tests.problems import give_gradients, parameters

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
    """The code of each case's kernels, and what their launchers got in two steps."""
    from sps_triton.kernels.triton_symmetric import symmetric_product

    launched, code, launches, products = [], {}, {}, {}
    for target in TARGETS:
        pretend(target, lambda kernel, *arguments: launched.append((kernel, arguments)))
        for case in EVERYWHERE + ON_SM_90 * (target == "sm_90"):
            params, loss = parameters((5000,), dtype=case[1]), torch.tensor(1.0)
            give_gradients(params)
            optimizer = case[0](params, state_dtype=case[2], safeguard=case not in PUBLISHED)
            choice.scalar_stage.cache_clear()
            sums = torch.zeros(32, dtype=torch.float64)
            for _ in range(2):
                optimizer.step(loss=loss)
                scalars = choice.scalar_stage("auto", sums.device, optimizer.tracker.rule, True)
                scalars(None, Losses(sums, sums, 1), sums, sums, sums, True)
            code[target, case] = [(kernel.name, code_of(kernel, target)) for kernel, _ in launched[:4]]
            launches[target, case] = [(id(kernel), *map(plain, arguments)) for kernel, arguments in launched]
            launched.clear()
        for x in (wide := torch.zeros(2, 1024, 2048, dtype=torch.bfloat16), wide.mT.contiguous().mT):
            symmetric_product(x, x.mT, None if x is wide else x[:, :, :1024].contiguous(), 0.5, 0.5)
        products[target] = [code_of(kernel, target) for kernel, _ in launched]
        launched.clear()
    return code, launches, products


def plain(argument):
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr(), argument.dtype
    return "metadata" if type(argument).__name__ == "LazyDict" else repr(argument)


@pytest.fixture(scope="module")
def compiled():
    return on_ranks(compile_all, 1)[0]


@pytest.fixture
def kernels(compiled):
    return compiled[0]


def test_a_direct_launch_passes_what_tritons_own_did(compiled):
    for key, launches in compiled[1].items():
        assert len(launches) == 8 and launches[4:] == launches[:4], key


def test_the_symmetric_product_is_pipelined_on_the_matrix_units_and_spills_nothing(compiled):
    assert all(len(codes) == 2 and all(codes) for codes in compiled[2].values())
    for target, instruction in {"sm_80": "HMMA", "sm_90": "HGMMA"}.items():
        for code in compiled[2][target]:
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
