"""What Numba makes of the formulas."""

import re

import pytest
import torch
from numba.core import caching

from sps_triton import SPSAdam
from sps_triton.backends import numba_backend
from sps_triton.directions import adam, ima
from sps_triton.kernels.numba_passes import compile_passes
from sps_triton.kernels.table import Signature
from tests.launch import on_ranks
from tests.problems import assert_follows, give_gradients, parameters, step_both, with_reference


@pytest.fixture
def uncached(monkeypatch):
    """The loops that a step compiles where Numba finds no folder to write to."""

    def refuse(self, function):
        raise RuntimeError("cannot cache function: no locator available")

    def compile_once(signature, parallel):
        if not loops:
            loops.extend(compile_passes.__wrapped__(signature, parallel=parallel))
        return loops

    loops = []
    monkeypatch.setattr(caching.CacheImpl, "__init__", refuse)
    monkeypatch.setattr(numba_backend, "compile_passes", compile_once)
    return loops


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_loops_need_no_cache_and_compute_on_whole_blocks_of_fp32(uncached, dtype):
    params = parameters((50,), dtype=dtype)
    optimizer, reference = with_reference(SPSAdam, params, "numba")
    give_gradients(params)
    step_both(optimizer, reference, 5.0)
    assert_follows(optimizer, reference, 1)

    assert len(uncached) == 2
    for loop in uncached:
        (code,) = loop.inspect_llvm().values()
        assert re.search(r"call .*llvm\.(sqrt|fabs)\.v32f32", code)
        assert not re.search(r"<32 x (double|i64)>", code)


def stepped():
    """The weights after steps that use every operation, and how many of the loops came from the cache."""
    torch.manual_seed(0)
    (p,) = parameters((1001,), dtype=torch.bfloat16)
    give_gradients([p])
    optimizer = SPSAdam([p], state_dtype=torch.int8, warmup_steps=0)
    for _ in range(3):
        optimizer.step(loss=2.0)
    signature = Signature(x=p.dtype, g=p.dtype, state=torch.int8, direction=adam.DIRECTION, exact=False)
    return p.tolist(), sum(len(loop.stats.cache_hits) for loop in compile_passes(signature, parallel=False))


def test_a_second_process_compiles_nothing_and_a_cpu_without_wide_vectors_gives_the_same_bits():
    weights, _ = stepped()
    assert on_ranks(stepped, 1) == [(weights, 2)]
    assert on_ranks(stepped, 1, env={"NUMBA_CPU_NAME": "generic"})[0][0] == weights


def test_each_variant_is_cached_under_its_own_name():
    variants = [
        compile_passes(
            Signature(x=dtype, g=dtype, state=dtype, direction=direction, exact=False),
            parallel=parallel,
        )
        for dtype in (torch.float32, torch.bfloat16)
        for direction in (ima.DIRECTION, adam.DIRECTION)
        for parallel in (True, False)
    ]
    assert len({loop.py_func.__qualname__ for loops in variants for loop in loops}) == 16
