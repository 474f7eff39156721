import subprocess
import sys

import pytest
import torch

from sps_triton.backends.choice import c_compiler, resolve
from tests.launch import environment


def test_auto_takes_the_compiled_loops_where_there_are_some():
    assert [resolve("auto", torch.device(kind)) for kind in ("cpu", "mps")] == ["numba", "torch"]


def test_a_missing_c_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"no C compiler.*no-such-compiler"):
        c_compiler()


WITHOUT_NUMBA = """
import sys, warnings
sys.modules["numba"] = None
import torch
from sps_triton import SPSAdam

for size, backend in ((10, "auto"), (10**6, "torch"), (10**6, "auto")):
    p = torch.nn.Parameter(torch.ones(size))
    p.grad = torch.ones(size)
    with warnings.catch_warnings(record=True) as caught:
        SPSAdam([p], backend=backend).step(loss=1.0)
    print(bool((p < 1).all()), any("pip install numba" in str(each.message) for each in caught))
"""


def test_without_numba_a_cpu_trains_and_a_large_model_is_told_what_it_misses():
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_NUMBA], env=environment(), text=True)
    assert printed.splitlines() == ["True False", "True False", "True True"]
