import pytest
import torch
from torch import nn

from sps_triton import SPS, SPSIMA, SPSAdam
from tests.problems import give_gradients, parameters


@pytest.mark.parametrize(
    ("dtype", "start", "move"),
    [(torch.bfloat16, 1.5, 1e-3), (torch.float16, -1.5, 1e-4), (torch.float16, 2.0**-20, 1e-8)],
)
def test_updates_below_the_spacing_add_up(place, dtype, start, move):
    p = nn.Parameter(torch.full((8192,), start, dtype=dtype, device=place.device))
    optimizer = SPS([p], safeguard=False, max_step=move, backend=place.backend)
    p.grad = torch.ones_like(p)
    for _ in range(8):
        optimizer.step(loss=1e6)
    moves = (start - p.detach().double()) / (8 * move)
    assert float(moves.mean()) == pytest.approx(1, abs=0.04)
    # Independent draws give a spread near 1 here; the same draw at every step would give about 2.6.
    assert 0.5 < float(moves.std()) < 1.2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_step_of_zero_moves_no_weight(place, dtype):
    scales = torch.logspace(-9, 3, 2000)
    p = nn.Parameter((torch.randn(2000) * scales).to(place.device, dtype))
    before = p.detach().clone()
    give_gradients([p])
    SPS([p], safeguard=False, backend=place.backend).step(loss=0.0)
    assert torch.equal(p, before)


def test_a_bfloat16_second_moment_still_decays(place):
    (p,) = parameters((4096,), device=place.device)
    optimizer = SPSAdam([p], betas=(0.8, 0.999), state_dtype=torch.bfloat16, backend=place.backend)
    p.grad = torch.zeros_like(p)
    optimizer.step(loss=1.0)
    v = optimizer.state[p]["exp_avg_sq"].fill_(1.5)
    for _ in range(10):
        optimizer.step(loss=1.0)
    assert float(1 - v.double().mean() / 1.5) == pytest.approx(1 - 0.999**10, rel=0.05)


def test_all_backends_draw_the_same_bits(place):
    results = []
    for backend, device in (place, ("torch", "cpu")):
        torch.manual_seed(0)
        params = parameters((70000,), (33,), dtype=torch.bfloat16, device=device)
        give_gradients(params)
        SPS(params, safeguard=False, max_step=2.0**-5, backend=backend).step(loss=1e6)
        results.append(torch.cat(params).cpu())
    assert torch.equal(*results)


@pytest.mark.parametrize(("kind", "key"), [(SPSIMA, "exp_avg"), (SPSAdam, "exp_avg_sq")])
def test_the_cpu_loops_round_the_state_as_torch_does(kind, key):
    """These pass through no square root and, under the cap, no sum: backends differ in those."""
    results = []
    for backend in ("numba", "torch"):
        torch.manual_seed(0)
        params = parameters((70000,), (33,), dtype=torch.bfloat16)
        optimizer = kind(params, safeguard=False, max_step=0.01, backend=backend)
        for _ in range(3):
            give_gradients(params)
            optimizer.step(loss=1e6)
        results.append(torch.cat([optimizer.state[p][key] for p in params]))
    assert torch.equal(*results)
