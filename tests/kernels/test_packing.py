"""8-bit state: the format, and each backend's use of it."""

import math

import pytest
import torch
from torch import nn

from sps_triton import SPSIMA, SPSAdam, stats
from sps_triton.backends.torch_chunks import packed, unpacked
from sps_triton.formulas.packing import BLOCK, NEAREST
from tests.problems import give_gradients, parameters, step_both, with_reference

# For each tensor of the state: the bits of a mantissa, and the binades from the largest value to zero's.
FORMATS = [(5, 3), (3, 31)]


def round_trip(values, noise, slot):
    codes, scales = packed(values, noise, slot)
    return unpacked(codes, torch.stack([scales, scales], 1), slot)


def wild(slot):
    """Blocks at all scales, some with values of very different sizes."""
    spread = torch.rand(600, 1) * 8 * torch.randn(600, BLOCK)
    values = (torch.linspace(-60, 60, 600)[:, None] + spread.clamp(-25, 25)).exp2() * torch.randn(600, BLOCK)
    values[::7, 3] = 0
    return values.abs() if slot else values


@pytest.mark.parametrize("slot", [0, 1])
def test_the_least_and_the_most_noise_give_the_two_neighbours(slot):
    values, (mantissa, binades) = wild(slot), FORMATS[slot]
    size = values.double().abs()

    def binade(a):
        return a.log2().floor()

    largest = size.amax(1, keepdim=True)
    unit = (binade(largest) - mantissa).exp2()
    top = binade((largest / unit).ceil() * unit)
    spacing = (torch.maximum(binade(size), top - binades + 1) - mantissa).exp2()
    # The arithmetic is fp32's and the noise has 16 bits, so a value this near a neighbour is on it.
    place = size / spacing
    clear = (place - place.round()).abs() > 1e-4
    for noise, neighbour in ((0, place.floor()), (0xFFFF, place.ceil()), (NEAREST, (place + 0.5).floor())):
        kept = clear & ((place.frac() - 0.5).abs() > 1e-4)
        assert kept.double().mean() > 0.5
        assert torch.equal(
            round_trip(values, noise, slot).double()[kept], (values.sign() * neighbour * spacing)[kept]
        )


@pytest.mark.parametrize("slot", [0, 1])
def test_packed_values_are_bfloat16_and_pack_to_themselves(slot):
    edges = torch.tensor([0.0, 1e-45, 1e-38, 1e-33, 1 - 2**-24, 1e38])[:, None] * torch.linspace(0, 1, BLOCK)
    values = torch.cat([wild(slot), edges])
    once = round_trip(values, torch.randint(1 << 16, values.shape, dtype=torch.int32), slot)
    assert once.isfinite().all() and not once[values == 0].any()
    assert torch.equal(once.bfloat16().float(), once)
    assert torch.equal(round_trip(once, NEAREST, slot), once)


def state(optimizer, key):
    return torch.cat([each[key].flatten().cpu() for each in optimizer.state_dict()["state"].values()])


@pytest.mark.parametrize("safeguard", [True, False])
@pytest.mark.parametrize("kind", [SPSIMA, SPSAdam])
def test_the_weights_follow_the_reference(place, kind, safeguard):
    params = parameters((), (0,), (7, 5), (4500,), device=place.device)
    params.append(nn.Parameter(torch.randn(80, 30, device=place.device)[::2].t()))
    start = torch.cat([p.detach().flatten() for p in params]).cpu().double()
    options = {"state_dtype": torch.int8, "safeguard": safeguard, "warmup_steps": 0}
    optimizer, reference = with_reference(kind, params, place.backend, **options)
    for loss in (40.0, 30.0, 20.0):
        give_gradients(params)
        step_both(optimizer, reference, loss)
    moved, wanted = (
        torch.cat([x.detach().flatten().cpu() for x in xs]) - start for xs in (params, reference.x)
    )
    # The spacing of v is at most an eighth of it, so one rounding moves its root by 2.5% or less, typically.
    assert (moved - wanted).norm() < 0.025 * wanted.norm()
    assert float(moved @ wanted / (wanted @ wanted)) == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize(("kind", "key"), [(SPSIMA, "exp_avg"), (SPSAdam, "exp_avg_sq")])
@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 0), (torch.bfloat16, 0), (torch.float32, 3)])
def test_all_backends_keep_the_same_values(place, kind, key, dtype, offset):
    """With these coefficients each product is exact, so a fused multiply-add changes nothing."""
    momentum = {"momentum": 0.5} if kind is SPSIMA else {"betas": (0.5, 0.5)}
    options = {"state_dtype": torch.int8, "safeguard": False, "max_step": 2.0**-7, **momentum}
    results = []
    for backend, device in (place, ("torch", "cpu")):
        torch.manual_seed(0)
        params = parameters((9000,), (33,), dtype=dtype, device=device)
        optimizer = kind(params, backend=backend, **options)
        for _ in range(2):
            for p in params:
                p.grad = torch.randn(offset + len(p)).bfloat16().to(device, dtype)[offset:]
            optimizer.step(loss=1e6)
        results.append(state(optimizer, key))
    assert results[0].any() and torch.equal(*results)


def test_changes_below_the_spacing_add_up(place):
    (p,) = parameters((8192,), device=place.device)
    optimizer = SPSAdam(
        [p], betas=(0.99, 0.995), state_dtype=torch.int8, safeguard=False, backend=place.backend
    )
    optimizer.state[p] = {"exp_avg": torch.full_like(p, -1.5), "exp_avg_sq": torch.full_like(p, 1.5)}
    p.grad = torch.zeros_like(p)
    for _ in range(6):
        optimizer.step(loss=1.0)
    for key, beta in (("exp_avg", 0.99), ("exp_avg_sq", 0.995)):
        assert float(1 - state(optimizer, key).double().abs().mean() / 1.5) == pytest.approx(
            1 - beta**6, rel=0.05
        )


def test_a_step_that_is_not_finite_changes_nothing(place):
    params = parameters((5,), (300,), device=place.device)
    optimizer = SPSAdam(params, state_dtype=torch.int8, backend=place.backend)
    give_gradients(params)
    optimizer.step(loss=1.0)
    kept = [t for p in params for t in (p, *optimizer.state[p].values())]
    before = [t.clone() for t in kept]
    params[1].grad[77] = math.inf
    optimizer.step(loss=1.0)
    assert all(map(torch.equal, kept, before)) and stats(optimizer)["skipped"] == 1


def test_the_last_block_touches_nothing_after_it(place):
    size, fence = 1061, 7
    (p,) = parameters((size,), device=place.device)
    rows = -(-size // BLOCK)
    codes = torch.full((2, 2048), fence, dtype=torch.int8, device=place.device)
    scales = torch.full((2 * rows, 2), fence, dtype=torch.uint8, device=place.device)
    optimizer = SPSAdam([p], state_dtype=torch.int8, backend=place.backend)
    d, v = codes[:, :size].zero_()
    optimizer.state[p] = {"exp_avg": d, "exp_avg_sq": v, "scales": scales[:rows].zero_()}
    give_gradients([p])
    optimizer.step(loss=1.0)
    assert scales[:rows].all() and (scales[rows:] == fence).all() and (codes[:, size:] == fence).all()
    optimizer.state[p]["scales"] = scales[: rows - 1]
    with pytest.raises(ValueError, match="no longer match"):
        optimizer.step(loss=1.0)
