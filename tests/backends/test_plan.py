"""The kernels write through raw addresses, so whatever happens to a tensor must reach the table."""

import pytest
import torch
from torch import nn

from sps_triton import SPS, SPSAdam
from tests.problems import assert_follows, give_gradients, parameters, step_both, with_reference


def test_moved_tensors_are_followed_and_their_old_memory_is_left_alone(place):
    params = parameters((40,), (300,), device=place.device)
    optimizer, reference = with_reference(SPSAdam, params, place.backend, warmup_steps=0)
    abandoned = []
    for moved in (None, "weight", "exp_avg", "exp_avg_sq"):
        state = optimizer.state[params[1]]
        if moved == "weight":
            old, params[1].data = params[1].data, params[1].data.clone()
        elif moved:
            old, state[moved] = state[moved], state[moved].clone()
        if moved:
            abandoned.append((old, old.clone()))
        give_gradients(params)
        step_both(optimizer, reference, 5.0)
    assert_follows(optimizer, reference)
    assert all(torch.equal(*pair) for pair in abandoned)


def test_a_parameter_that_shrinks_in_place_is_not_written_past_its_end(place):
    (p,) = parameters((300,), device=place.device)
    optimizer = SPS([p], backend=place.backend)
    give_gradients([p])
    optimizer.step(loss=1.0)
    whole, p.grad = p.data, None
    p.data, tail = whole[:100], whole[100:].clone()
    give_gradients([p])
    optimizer.step(loss=1.0)
    assert torch.equal(whole[100:], tail)


def test_state_of_another_shape_is_refused(place):
    (p,) = parameters((30,), device=place.device)
    optimizer = SPSAdam([p], backend=place.backend)
    give_gradients([p])
    optimizer.step(loss=1.0)
    p.grad, p.data = None, torch.zeros(50, device=place.device)
    give_gradients([p])
    with pytest.raises(ValueError, match="no longer match"):
        optimizer.step(loss=1.0)
    assert not p.any()
    del optimizer.state[p]
    optimizer.step(loss=1.0)
    assert p.all()


def test_a_sparse_gradient_is_refused(device, rule):
    dense, table = nn.Linear(4, 1).to(device), nn.Embedding(9, 4, sparse=True).to(device)
    optimizer = rule([*dense.parameters(), table.weight])
    before = dense.weight.clone()
    loss = dense(table(torch.tensor([1, 2], device=device))).square().sum()
    loss.backward()
    with pytest.raises(ValueError, match="sparse=False"):
        optimizer.step(loss=loss)
    assert torch.equal(dense.weight, before)


def test_a_complex_parameter_is_refused():
    params = parameters((3,), dtype=torch.complex64)
    give_gradients(params)
    with pytest.raises(ValueError, match="complex64"):
        SPS(params).step(loss=1.0)


def test_two_parameters_over_one_memory_are_refused():
    memory = torch.ones(8)
    params = [nn.Parameter(memory), nn.Parameter(memory[4:])]
    give_gradients(params)
    with pytest.raises(ValueError, match="share memory"):
        SPS(params).step(loss=1.0)


def test_autograd_notices_a_graph_that_saved_the_old_weights(place):
    (p,) = parameters((3,), device=place.device)
    saved = (p * p).sum()
    give_gradients([p])
    SPS([p], backend=place.backend).step(loss=1.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()


def test_a_backend_that_cannot_reach_the_tensors_is_refused():
    params = parameters((3,), device="meta")
    params[0].grad = torch.empty_like(params[0])
    with pytest.raises(ValueError, match='use backend="auto"'):
        SPS(params, backend="numba").step(loss=1.0)


class Doubled(torch.Tensor):
    """Has real memory, and means twice what that holds."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            plain = [2 * a.as_subclass(torch.Tensor) if isinstance(a, cls) else a for a in args]
        return func(*plain, **(kwargs or {}))


@pytest.mark.parametrize(
    "disguise", [lambda g: torch._neg_view(-g), lambda g: torch.Tensor._make_subclass(Doubled, g / 2)]
)
def test_a_gradient_that_means_more_than_its_bytes_is_honoured(place, disguise):
    (p,) = parameters((40,), device=place.device)
    optimizer, reference = with_reference(SPSAdam, [p], place.backend, warmup_steps=0)
    for disguised in (False, True, False):
        give_gradients([p])
        reference.step([p.grad], 5.0)
        p.grad = disguise(p.grad) if disguised else p.grad
        optimizer.step(loss=5.0)
    assert_follows(optimizer, reference)
