import gc
import os
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

import sps_triton

CUDA = torch.cuda.is_available()
if not CUDA:
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_unconfigure():
    gc.unfreeze()  # some tests freeze the heap for speed, which Triton's bindings would report as a leak


class Place(NamedTuple):
    backend: str
    device: str


PLACES = [Place("triton", "cuda" if CUDA else "cpu"), Place("numba", "cpu"), Place("torch", "cpu")]
PLACES += [Place("torch", "cuda")] * CUDA


@pytest.fixture(params=PLACES, ids="-".join)
def place(request):
    """Each backend, on each device that it runs on here."""
    return request.param


@pytest.fixture
def device():
    """The fastest device, for tests of what does not depend on the backend."""
    return "cuda" if CUDA else "cpu"


@pytest.fixture(params=["SPS", "SPSIMA", "SPSAdam"])
def rule(request):
    return getattr(sps_triton, request.param)


@pytest.fixture(autouse=True)
def _repeatable():
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture
def hosts_on_the_cpu(monkeypatch):
    """For a Trainer or an Accelerator in the tests' own process, whose shared state must not outlive it."""
    from tests.hosts import hosts

    arguments = hosts.arguments
    monkeypatch.setattr(hosts, "arguments", lambda *given, **named: arguments(*given, use_cpu=True, **named))
    yield
    hosts.reset()
    gc.unfreeze()
