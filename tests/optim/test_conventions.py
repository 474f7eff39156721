"""What torch asks of each of its own optimizers. AdamW takes every test too, to show that it is fair."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from sps_triton import SPS, SPSIMA, SPSAdam
from tests.problems import batches, loss_of, network, weights

KINDS = {
    "SPS": SPS,
    "SPSIMA": SPSIMA,
    "SPSAdam": SPSAdam,
    "AdamW": partial(torch.optim.AdamW, lr=0.02, weight_decay=0),
}
SCHEDULES = {
    "step": lambda opt, _: lr_scheduler.StepLR(opt, 5, 0.7),
    "polynomial": lambda opt, _: lr_scheduler.PolynomialLR(opt, 30, 0.9),
    "restarts": lambda opt, _: lr_scheduler.CosineAnnealingWarmRestarts(opt, 8),
    "plateau": lambda opt, _: lr_scheduler.ReduceLROnPlateau(opt, patience=1),
    "in turn": lambda opt, _: lr_scheduler.SequentialLR(
        opt, [lr_scheduler.LinearLR(opt, 1e-3), lr_scheduler.ExponentialLR(opt, 0.99)], [5]
    ),
    "one cycle": lambda opt, lr: lr_scheduler.OneCycleLR(opt, lr, 40, cycle_momentum=_has_momentum(opt)),
    "cyclic": lambda opt, lr: lr_scheduler.CyclicLR(opt, lr / 9, lr, 5, cycle_momentum=_has_momentum(opt)),
    "averaging": lambda opt, lr: torch.optim.swa_utils.SWALR(opt, lr / 2),
}
(BATCH,) = batches(1)


def _has_momentum(optimizer):
    return bool({"momentum", "betas"} & optimizer.defaults.keys())


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


def step(model, optimizer, count=1):
    def closure():
        optimizer.zero_grad()
        loss = loss_of(model, [tensor.to(model[0].weight.dtype) for tensor in BATCH])
        loss.backward()
        return loss

    return [optimizer.step(closure).item() for _ in range(count)]


def started(kind, listed=nn.Module.parameters, **options):
    model = network()
    optimizer = kind(listed(model), **options)
    step(model, optimizer, 3)
    return model, optimizer


def assert_equal(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = [found[key] for key in expected], list(expected.values())
    if isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_equal(*pair)
    else:
        assert torch.equal(found, expected) if torch.is_tensor(expected) else found == expected


def assert_go_on_alike(one, other):
    assert step(*one, 4) == step(*other, 4)
    assert_equal(weights(one[0]), weights(other[0]))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (lambda a, b: [a], TypeError, "iterable of Tensors"),
        (lambda a, b: [[]], ValueError, "empty parameter list"),
        (lambda a, b: [[2 * a]], ValueError, "non-leaf"),
        (lambda a, b: [[{"params": a}, {"params": a}]], ValueError, "more than one parameter group"),
        (lambda a, b: [[("a", a), b]], ValueError, "with/without names"),
        (lambda a, b: [[{"params": [a]}, {"params": [("b", b)]}]], ValueError, "with/without names"),
    ],
)
def test_a_bad_list_of_parameters_is_refused(kind, arguments, error, words):
    with pytest.raises(error, match=words):
        kind(*arguments(*network()[0].parameters()))


@pytest.mark.parametrize("bad", [{"lr": -1.0}, {"lr": torch.ones(2)}, {"weight_decay": -1}])
def test_a_bad_value_is_refused(kind, bad):
    with pytest.raises(ValueError, match=r"lr|learning rate|weight_decay"):
        kind(network().parameters(), **bad)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_loss_falls_under_each_schedule_with_strided_weights(kind, schedule):
    model = network()
    model[0].weight = nn.Parameter(model[0].weight.detach().repeat_interleave(2, 1)[:, ::2])
    optimizer = kind([{"params": model[0].parameters()}, {"params": model[2].parameters()}])
    scheduler, losses = SCHEDULES[schedule](optimizer, optimizer.defaults["lr"]), []
    for _ in range(30):
        losses += step(model, optimizer)
        scheduler.step(*losses[-1:] * (schedule == "plateau"))
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_a_tensor_is_as_good_an_lr_as_a_number(kind, shape):
    tensor = started(kind, lr=torch.full(shape, 0.5))
    torch.testing.assert_close(weights(tensor[0]), weights(started(kind, lr=0.5)[0]))


@pytest.mark.parametrize("kind", [KINDS["SPSAdam"], KINDS["AdamW"]], ids=["SPSAdam", "AdamW"])
def test_tensors_are_as_good_betas_as_numbers(kind):
    tensors = started(kind, betas=(torch.tensor(0.75), torch.tensor([[0.875]])))
    torch.testing.assert_close(weights(tensors[0]), weights(started(kind, betas=(0.75, 0.875))[0]))


@pytest.mark.parametrize("gradient", [lambda _: None, torch.zeros_like], ids=["none", "zero"])
def test_no_gradient_moves_nothing(kind, gradient):
    model = network()
    optimizer = kind(model.parameters())
    for parameter in model.parameters():
        parameter.grad = gradient(parameter)
    assert optimizer.step(lambda: torch.tensor([1])) == 1
    assert_equal(weights(model), weights(network()))


def test_parameters_with_no_elements_or_no_dimensions(kind):
    params = [torch.ones(shape, requires_grad=True) for shape in ((3, 0), (0,), ())]

    def closure():
        (loss := sum(p.square().sum() for p in params)).backward()
        return loss

    kind(params, weight_decay=0.1).step(closure)
    assert params[-1] < 1


def test_a_step_leaves_the_gradients_as_they_were(kind):
    model, optimizer = started(kind, weight_decay=0.1)
    twin = copy.deepcopy(model)
    twin.zero_grad()
    loss_of(twin, BATCH).backward()
    step(model, optimizer)
    assert_equal([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_a_graph_that_saved_the_old_weights_is_refused(kind):
    model, optimizer = started(kind)
    stale = loss_of(model, BATCH)
    step(model, optimizer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("default", [torch.float64, torch.float16, torch.bfloat16])
def test_the_default_type_changes_nothing(kind, default):
    model = network()
    torch.set_default_dtype(default)
    try:
        step(model, kind(model.parameters()), 3)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(weights(model), weights(started(kind)[0]))


def test_the_default_device_changes_nothing(kind):
    if kind is KINDS["AdamW"]:
        kind = partial(kind, fused=True)  # its other forms count their steps on the default device
    model = network()
    with torch.device("meta"):
        step(model, kind(model.parameters()), 3)
    assert_equal(weights(model), weights(started(kind)[0]))


def test_it_prints_its_groups(kind):
    assert "Parameter Group 0" in repr(started(kind, nn.Module.named_parameters)[1])


@pytest.mark.parametrize("saved", [nn.Module.parameters, nn.Module.named_parameters])
@pytest.mark.parametrize("loaded", [nn.Module.parameters, nn.Module.named_parameters])
def test_state_passes_through_a_file_with_or_without_names(kind, saved, loaded):
    model, optimizer = started(kind, saved)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    state, twin = torch.load(io.BytesIO(file.getvalue()), weights_only=True), copy.deepcopy(model)
    resumed, given = kind(loaded(twin)), copy.deepcopy(state)
    resumed.load_state_dict(given)
    assert_equal(given, state)
    assert ("param_names" in resumed.param_groups[0]) == (nn.Module.named_parameters in (saved, loaded))
    assert_go_on_alike((model, optimizer), (twin, resumed))
    assert_equal(resumed.state_dict()["state"], optimizer.state_dict()["state"])


def test_its_own_state_loads_back_and_changes_nothing(kind):
    model, optimizer = started(kind)
    optimizer.load_state_dict(optimizer.state_dict())
    assert_go_on_alike((model, optimizer), started(kind))


def test_state_from_before_the_first_step_loads(kind):
    model, optimizer = started(kind)
    optimizer.load_state_dict(kind(model.parameters()).state_dict())
    twin = copy.deepcopy(model)
    assert_go_on_alike((model, optimizer), (twin, kind(twin.parameters())))


def test_state_loads_over_weights_of_another_type(kind):
    model, optimizer = started(kind)
    twin = copy.deepcopy(model).double()
    resumed = kind(twin.parameters())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert step(twin, resumed, 3) == pytest.approx(step(model, optimizer, 3), rel=1e-4)


def test_a_deep_copy_has_every_public_attribute(kind):
    optimizer = started(kind)[1]
    public = [
        {name for name in vars(each) if name[0] != "_"} for each in (optimizer, copy.deepcopy(optimizer))
    ]
    assert public[0] == public[1]


def test_each_hook_of_a_step_runs_once_and_in_order(kind):
    (model, optimizer), calls = started(kind), []
    registers = [
        register_optimizer_step_pre_hook,
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_post_hook,
    ]
    handles = [register(lambda *_, i=i: calls.append(i)) for i, register in enumerate(registers)]
    try:
        step(model, optimizer, 2)
    finally:
        for handle in handles:
            handle.remove()
    step(model, optimizer)
    assert calls == [0, 1, 2, 3] * 2


def test_hooks_can_add_to_the_saved_state(kind):
    (model, optimizer), seen = started(kind), []
    optimizer.register_state_dict_pre_hook(lambda opt: opt.state.update(before=1))
    optimizer.register_state_dict_post_hook(lambda _, state: seen.append(copy.deepcopy(state)))
    optimizer.register_state_dict_post_hook(lambda _, state: {**state, "after": 2})
    state = optimizer.state_dict()
    assert (state["state"]["before"], state.pop("after")) == (1, 2)
    assert_equal(seen, [state])
    resumed = kind(model.parameters())
    resumed.load_state_dict(state)
    assert resumed.state["before"] == 1


def test_hooks_can_change_what_is_loaded_and_see_the_outcome(kind):
    (model, optimizer), seen = started(kind), []
    twin = copy.deepcopy(model)
    resumed = kind(twin.parameters())
    resumed.register_load_state_dict_pre_hook(lambda _, state: state["inner"])
    resumed.register_load_state_dict_post_hook(lambda opt: seen.append(copy.deepcopy(opt.state_dict())))
    resumed.load_state_dict({"inner": copy.deepcopy(optimizer.state_dict())})
    assert_equal(seen, [optimizer.state_dict()])
    assert_go_on_alike((model, optimizer), (twin, resumed))


def test_a_group_can_join_a_run(kind):
    model = network()
    optimizer = kind(model[2].parameters())
    step(model, optimizer, 3)
    model.zero_grad()
    optimizer.add_param_group({"params": model[0].parameters(), "label": "body"})
    step(model, optimizer)
    assert not torch.equal(model[0].weight, network()[0].weight)
    assert optimizer.state_dict()["param_groups"][1]["label"] == "body"


def test_a_compiled_step_is_the_plain_one(kind):
    model = network()
    optimizer = kind(model.parameters())
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    step(model, optimizer, 3)
    torch.testing.assert_close(weights(model), weights(started(kind)[0]))
