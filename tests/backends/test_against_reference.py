import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from sps_triton import SPS, SPSIMA, SPSAdam, stats
from sps_triton.backends import torch_backend
from tests.problems import assert_follows, give_gradients, listed, parameters, step_both, with_reference

ODD_SHAPES = [(), (1,), (0,), (3, 0), (7, 5), (257,), (1023,), (4097,), (33001,)]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def run(optimizer, reference, steps=5, loss=40.0):
    for t in range(steps):
        give_gradients(listed(optimizer))
        step_both(optimizer, reference, loss / (1 + t), target=0.5)
    assert_follows(optimizer, reference, steps)


@pytest.mark.parametrize("safeguard", [True, False])
def test_odd_sizes(place, rule, safeguard):
    params = parameters(*ODD_SHAPES, device=place.device)
    start = params[-1].detach().clone()
    optimizer, reference = with_reference(rule, params, place.backend, safeguard=safeguard, warmup_steps=2)
    run(optimizer, reference, steps=3)
    assert stats(optimizer)["step_size"] == pytest.approx(reference.step_size, rel=1e-5)
    assert (params[-1] - start).abs().max() > 1e-3


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_each_type(place, rule, dtype):
    params = parameters((5,), (2500,), dtype=dtype, device=place.device)
    start = params[1].detach().to("cpu", torch.float64, copy=True)
    optimizer, reference = with_reference(rule, params, place.backend, warmup_steps=0, weight_decay=0.1)
    run(optimizer, reference, steps=3, loss=100.0)
    # Rounding is noise, so along the reference's move it averages out.
    moved, expected = params[1].detach().cpu().double() - start, reference.x[1] - start
    assert float(moved @ expected / (expected @ expected)) == pytest.approx(1, abs=0.01)


def test_mixed_types_share_one_step_size(place, rule):
    params = [p for dtype in DTYPES for p in parameters((300,), dtype=dtype, device=place.device)]
    optimizer, reference = with_reference(rule, params, place.backend, warmup_steps=0)
    run(optimizer, reference, steps=1)
    assert stats(optimizer)["step_size"] == pytest.approx(reference.step_size, rel=1e-6)


@pytest.mark.parametrize(("dtype", "safeguard"), [(torch.float32, False), (torch.bfloat16, True)])
@pytest.mark.parametrize("offsets", [(1, 1, 1), (3, 3, 3), (1, 0, 0), (0, 2, 0), (0, 0, 1), (1, 2, 3)])
def test_misaligned_views_touch_nothing_around_them(place, dtype, safeguard, offsets):
    size, fence = 2600, 7.0
    buffers = [torch.full((size + 8,), fence, dtype=dtype, device=place.device) for _ in range(4)]
    spans = [slice(offset, offset + size) for offset in (*offsets, offsets[-1])]
    x, g, d, v = (buffer[span] for buffer, span in zip(buffers, spans, strict=True))
    p = nn.Parameter(x.normal_())
    optimizer, reference = with_reference(SPSAdam, [p], place.backend, safeguard=safeguard, warmup_steps=0)
    optimizer.state[p] = {"exp_avg": d.zero_(), "exp_avg_sq": v.zero_()}
    for loss in (90.0, 80.0):
        p.grad = g.normal_(std=0.1)
        step_both(optimizer, reference, loss)
    assert_follows(optimizer, reference, 2)
    for buffer, span in zip(buffers, spans, strict=True):
        assert (buffer[: span.start] == fence).all() and (buffer[span.stop :] == fence).all()


def test_any_layout(place, rule):
    def new(*shape):
        return torch.randn(shape, device=place.device)

    tensors = [new(4, 3, 5, 5).to(memory_format=torch.channels_last), new(9, 7).t(), new(8, 10)[::2, 1:8]]
    optimizer, reference = with_reference(
        rule, list(map(nn.Parameter, tensors)), place.backend, warmup_steps=0
    )
    run(optimizer, reference, steps=2)
    for p in listed(optimizer):
        p.grad = new(*p.shape)  # laid out unlike its parameter
    step_both(optimizer, reference, 9.0)
    assert_follows(optimizer, reference)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_torch_backend_with_scalars_that_stay_tensors_as_on_a_card(monkeypatch, rule, dtype):
    monkeypatch.setattr(torch_backend, "readable", lambda buffer: buffer)
    params = parameters((5,), (70000,), dtype=dtype)
    optimizer, reference = with_reference(rule, params, "torch", warmup_steps=0, weight_decay=0.1)
    run(optimizer, reference, steps=2, loss=900.0)
    step_both(optimizer, reference, math.nan)
    assert_follows(optimizer, reference, 2)
    assert stats(optimizer)["step_size"] == pytest.approx(reference.step_size, rel=1e-3)


def test_the_published_step_by_hand(place):
    x = nn.Parameter(torch.tensor([3.0, 4.0], device=place.device))
    optimizer = SPS([x], safeguard=False, target=2.5, backend=place.backend)
    optimizer.backward((x * x).sum() / 2)
    optimizer.step()
    torch.testing.assert_close(x.detach().cpu(), torch.tensor([1.8, 2.4]))
    expected = {
        "step": 1,
        "skipped": 0,
        "step_size": 0.4,
        "bound": "polyak",
        "fresh": False,
        "loss": 12.5,
        "target": 2.5,
        "gap": 10,
        "grad_norm": 5,
    }
    assert stats(optimizer) == pytest.approx(expected)


@pytest.mark.parametrize("fresh", [True, False])
def test_the_default_rule_over_a_rough_loss_curve(place, fresh):
    params = parameters((9,), dtype=torch.float64, device=place.device)
    optimizer, reference = with_reference(SPSIMA, params, place.backend, fresh=fresh)
    curve = [4 / math.sqrt(t) for t in range(1, 16)] + [4000.0, 1.0, -300.0, 0.9, 0.0, -1.0, -2.0, 3.0]
    curve += [1e9 / t for t in range(50, 62)]  # a jump that lasts
    for loss in curve:
        give_gradients(params, scale=1.0)
        step_both(optimizer, reference, loss, target=0.25)
        assert stats(optimizer)["step_size"] == pytest.approx(reference.step_size, rel=1e-10)
    assert_follows(optimizer, reference, len(curve))


GROUP = st.fixed_dictionaries(
    {
        "sizes": st.lists(st.integers(0, 1500), min_size=1, max_size=3),
        "lr": st.sampled_from([1.0, 0.3, 0.0]),
        "weight_decay": st.sampled_from([0.0, 0.1]),
        "momentum": st.sampled_from([0.0, 0.8, "average"]),
        "beta2": st.sampled_from([0.0, 0.95, 0.999]),
    }
)


@settings(max_examples=8)
@given(
    drawn=st.lists(GROUP, min_size=1, max_size=2),
    safeguard=st.booleans(),
    max_step=st.sampled_from([math.inf, 0.01]),
    absent=st.sets(st.integers(0, 5), max_size=2),
)
def test_any_groups_and_options(place, rule, drawn, safeguard, max_step, absent):
    torch.manual_seed(0)
    groups = [{"params": parameters((40,), dtype=torch.float64, device=place.device)}]
    for each in drawn:
        own = {SPSIMA: {"momentum": each["momentum"]}, SPSAdam: {"betas": (each["momentum"], each["beta2"])}}
        params = parameters(*each["sizes"], dtype=torch.float64, device=place.device)
        groups.append(
            {"params": params, "lr": each["lr"], "weight_decay": each["weight_decay"], **own.get(rule, {})}
        )
    optimizer, reference = with_reference(rule, groups, place.backend, safeguard=safeguard, max_step=max_step)
    for t in range(3):
        give_gradients(listed(optimizer))
        for i, p in enumerate(listed(optimizer)):
            p.grad = None if i + t in absent else p.grad
        step_both(optimizer, reference, 5.0 - t)
    assert_follows(optimizer, reference)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("where", ["loss", "target", "gradient"])
def test_a_step_that_is_not_finite_leaves_only_its_count(place, where, poison):
    params = parameters((5,), (300,), device=place.device)
    optimizer, reference = with_reference(SPSAdam, params, place.backend, warmup_steps=0)
    run(optimizer, reference, steps=1)
    before = [t.clone() for p in params for t in (p, *optimizer.state[p].values())], stats(optimizer)

    values = {"loss": 3.0, "target": 0.0, "gradient": 0.1, where: poison}
    params[1].grad[77] = values.pop("gradient")
    optimizer.step(**values)

    after = [t for p in params for t in (p, *optimizer.state[p].values())]
    assert all(map(torch.equal, before[0], after))
    assert stats(optimizer) == {**before[1], "skipped": 1}
    run(optimizer, reference, steps=2)


@pytest.mark.parametrize("loss", [1e30, 1e-30, 0.0, -3.0])
@pytest.mark.parametrize("scale", [1e15, 1e-15, 0.0])
def test_extreme_losses_and_gradients_keep_the_weights_finite(place, rule, loss, scale):
    params = parameters((50,), device=place.device)
    optimizer = rule(params, backend=place.backend, warmup_steps=0)
    for _ in range(2):
        give_gradients(params, scale)
        optimizer.step(loss=loss)
    assert all(t.isfinite().all() for t in (*params, *optimizer.state[params[0]].values()))
    assert stats(optimizer)["step"] + stats(optimizer)["skipped"] == 2
