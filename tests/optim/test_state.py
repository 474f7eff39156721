import copy
import io
import pickle

import pytest
import torch

from sps_triton import SPS, SPSIMA, SPSAdam, stats
from tests.problems import batches, give_gradients, network, parameters, train, weights


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [
        (torch.float32, None),
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, None),
        (torch.bfloat16, torch.float32),
        (torch.float16, None),
        (torch.float32, torch.int8),
        (torch.bfloat16, torch.int8),
    ],
)
def test_a_resumed_run_is_the_unbroken_one(device, rule, dtype, state_dtype):
    data = batches(6, device=device, dtype=dtype)
    model = network(device, dtype)
    optimizer = rule(model.parameters(), warmup_steps=4, state_dtype=state_dtype)
    train(model, optimizer, data[:3])
    checkpoint = saved([model.state_dict(), optimizer.state_dict()])

    resumed_model = network(device, dtype)
    resumed = rule(resumed_model.parameters(), state_dtype=state_dtype)
    resumed_model.load_state_dict(checkpoint[0])
    resumed.load_state_dict(checkpoint[1])
    assert stats(resumed) == stats(optimizer)
    assert torch.equal(train(resumed_model, resumed, data[3:]), train(model, optimizer, data[3:]))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_trains_on_alone(device, rule, duplicate):
    model, data = network(device), batches(4, device=device)
    optimizer = rule(model.parameters(), target=0.3)
    before = train(model, optimizer, data[:2])
    after = train(*duplicate((model, optimizer)), data[2:])
    assert torch.equal(weights(model), before)
    assert torch.equal(train(model, optimizer, data[2:]), after)


@pytest.mark.parametrize(
    ("rule", "dtype", "state_dtype", "size"),
    [
        (SPS, torch.float32, None, 0),
        (SPSIMA, torch.float32, None, 4),
        (SPSAdam, torch.float32, None, 8),
        (SPSAdam, torch.float32, torch.bfloat16, 4),
        (SPSAdam, torch.bfloat16, None, 4),
        (SPSAdam, torch.float16, None, 8),
        (SPSIMA, torch.float32, torch.int8, 1 + 1 / 32),
        (SPSAdam, torch.float32, torch.int8, 2 + 2 / 32),
    ],
)
def test_bytes_of_state_for_each_weight(rule, dtype, state_dtype, size):
    params = parameters((64,), dtype=dtype)
    optimizer = rule(params, state_dtype=state_dtype)
    assert not optimizer.state
    give_gradients(params)
    optimizer.step(loss=1.0)
    assert sum(t.nbytes for state in optimizer.state.values() for t in state.values()) == 64 * size


@pytest.mark.parametrize("wide", [torch.bfloat16, torch.float32])
def test_state_converts_to_8_bits_and_back_on_load(device, wide):
    model, data = network(device), batches(4, device=device)
    optimizer = SPSAdam(model.parameters(), state_dtype=wide)
    train(model, optimizer, data[:2])
    states = [saved(optimizer.state_dict())]
    for dtype in (torch.int8, wide):
        optimizer = SPSAdam(model.parameters(), state_dtype=dtype)
        optimizer.load_state_dict(states[-1])
        assert optimizer.state[model[0].weight]["exp_avg"].dtype == dtype
        states.append(saved(optimizer.state_dict()))
    for first, narrow, last in zip(*(each["state"].values() for each in states), strict=True):
        assert narrow.keys() == first.keys()
        assert all(torch.equal(narrow[key].to(wide), last[key]) for key in first)
        # Half a spacing: that of the largest value for d, and of its own for v.
        d, v = (first[key].float() for key in SPSAdam.DIRECTION.state)
        torch.testing.assert_close(last["exp_avg"].float(), d, rtol=0, atol=float(d.abs().max()) / 64)
        torch.testing.assert_close(last["exp_avg_sq"].float(), v, rtol=1 / 16, atol=0)


def newer(state):
    state["param_groups"][0]["format"] += 1


def truncated(state):
    state["param_groups"][0]["tracker"].pop()


def reshaped(state):
    state["state"][2]["exp_avg"] = torch.zeros(4)


def as_codes(state):
    state["state"][2]["exp_avg"] = state["state"][2]["exp_avg"].to(torch.int8)


@pytest.mark.parametrize(
    ("source", "damage", "told"),
    [
        (torch.optim.AdamW, None, "saved by another optimizer"),
        (SPSIMA, None, "saved by SPSIMA"),
        (SPSAdam, newer, "update sps-triton"),
        (SPSAdam, truncated, "damaged"),
        (SPSAdam, reshaped, "same parameters"),
        (SPSAdam, as_codes, "save optimizer.state_dict"),
    ],
)
def test_state_that_is_not_ours_is_refused_and_nothing_is_lost(source, damage, told):
    model, data = network(), batches(2)
    other = source(model.parameters())
    give_gradients(model.parameters())
    other.step(lambda: 1.0)
    state = saved(other.state_dict())
    if damage:
        damage(state)

    optimizer = SPSAdam(model.parameters())
    train(model, optimizer, data[:1])
    untouched = copy.deepcopy((model, optimizer))
    with pytest.raises(ValueError, match=told):
        optimizer.load_state_dict(state)
    assert torch.equal(train(model, optimizer, data[1:]), train(*untouched, data[1:]))


def test_groups_that_a_host_restores_by_hand_bring_the_tracker():
    model, data = network(), batches(3)
    optimizer = SPS(model.parameters())
    train(model, optimizer, data[:2])
    twin = copy.deepcopy(model)
    resumed = SPS(twin.parameters())
    group = saved(optimizer.state_dict())["param_groups"][0]
    resumed.param_groups[0].update({key: value for key, value in group.items() if key != "params"})
    assert torch.equal(train(twin, resumed, data[2:]), train(model, optimizer, data[2:]))


def test_a_step_at_lr_zero_with_no_loss_only_makes_the_state():
    params = parameters((3,))
    optimizer = SPSAdam(params)
    optimizer.param_groups[0]["lr"] = 0.0
    give_gradients(params, scale=0)
    optimizer.step()
    assert list(optimizer.state[params[0]]) == ["exp_avg", "exp_avg_sq"]
    assert not any(stats(optimizer).values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_load_takes_the_saved_tensors_and_makes_no_copy(dtype):
    model = network(dtype=dtype)
    optimizer = SPSAdam(model.parameters(), state_dtype=torch.float32)
    train(model, optimizer, batches(1, dtype=dtype))
    state, resumed = saved(optimizer.state_dict()), SPSAdam(model.parameters())
    resumed.load_state_dict(state)
    addresses = [
        [t.data_ptr() for each in s.values() for t in each.values()] for s in (state["state"], resumed.state)
    ]
    assert addresses[0] == addresses[1]


def test_a_load_keeps_what_a_wrapper_put_into_the_state(rule):
    model = network()
    optimizer, weight = rule(model.parameters()), model[0].weight
    optimizer.state[weight]["slow"], optimizer.state["counter"] = torch.ones(2), {"k": 1}
    for _ in range(2):  # before the optimizer's own state is made, and after
        state, optimizer = saved(optimizer.state_dict()), rule(model.parameters())
        optimizer.load_state_dict(state)
        train(model, optimizer, batches(1))
    assert optimizer.state["counter"] == {"k": 1}
    assert set(optimizer.state[weight]) == {"slow", *optimizer.STATE_KEYS}
