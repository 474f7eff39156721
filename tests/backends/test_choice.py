import pytest
import torch

from sps_triton import SPS
from sps_triton.backends.choice import c_compiler, resolve
from sps_triton.kernels.numba_passes import compile_passes
from sps_triton.kernels.table import Signature
from tests.problems import give_gradients, parameters


def test_auto_takes_the_compiled_loops_where_there_are_some():
    assert [resolve("auto", torch.device(kind)) for kind in ("cpu", "mps")] == ["numba", "torch"]


def test_a_missing_c_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"no C compiler.*no-such-compiler"):
        c_compiler()


def test_the_cpu_loops_keep_to_the_threads_of_torch():
    import numba

    params = parameters((3,))
    give_gradients(params)
    SPS(params).step(loss=1.0)
    assert (torch.get_num_threads(), numba.get_num_threads()) == (1, 1)


def test_each_variant_of_the_cpu_loops_is_cached_under_its_own_name():
    variants = [
        Signature(x=dtype, g=dtype, state=dtype, momentum=True, adaptive=adaptive, inner=False)
        for dtype in (torch.float32, torch.bfloat16)
        for adaptive in (True, False)
    ]
    assert len({loop.py_func.__qualname__ for each in variants for loop in compile_passes(each)}) == 8
