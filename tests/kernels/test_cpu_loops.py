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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_loops_need_no_cache_and_are_vectorised_in_narrow_lanes(uncached, dtype):
    params = parameters((50,), dtype=dtype)
    optimizer, reference = with_reference(SPSAdam, params, "numba")
    give_gradients(params)
    step_both(optimizer, reference, 5.0)
    assert_follows(optimizer, reference, 1)

    assert len(uncached) == 2
    for loop in uncached:
        (code,) = loop.inspect_llvm().values()
        blocks = [block for block in code.split("\n\n") if re.search(r"llvm\.(sqrt|fabs)\.\w*v\d+f32", block)]
        assert blocks
        # In Numba, `1 - share` is a float64 and any sum of integers an int64, at half the speed.
        assert not [block for block in blocks if re.search(r"x (double|i64)>", block)]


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
