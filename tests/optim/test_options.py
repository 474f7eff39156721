import math

import pytest
import torch
from torch.optim import lr_scheduler

from sps_triton import SPS, SPSIMA, SPSAdam, stats
from tests.problems import assert_follows, give_gradients, parameters, step_both, with_reference


@pytest.mark.parametrize(
    ("rule", "name", "value"),
    [
        (SPS, "lr", -1.0),
        (SPS, "lr", math.nan),
        (SPS, "target", math.inf),
        (SPS, "target", "gpt2"),
        (SPS, "safeguard", "off"),
        (SPS, "warmup_steps", 0.1),
        (SPS, "max_step", 0),
        (SPS, "weight_decay", -0.1),
        (SPS, "state_dtype", torch.float16),
        (SPS, "backend", "cuda"),
        (SPS, "process_group", "world"),
        (SPSIMA, "momentum", 1.0),
        (SPSAdam, "betas", 0.9),
        (SPSAdam, "betas", (0.9, 1.0)),
        (SPSAdam, "eps", "tiny"),
        (SPSAdam, "eps", 0.0),
    ],
)
def test_a_bad_value_is_named(rule, name, value):
    with pytest.raises(ValueError, match=f"{name}=.* must be"):
        rule(parameters((2,)), **{name: value})


def test_a_mistyped_argument_suggests_the_right_one():
    with pytest.raises(TypeError, match="did you mean 'weight_decay'"):
        SPS(parameters((2,)), weight_decy=0.1)
    with pytest.raises(TypeError, match="no argument 'd_coef': remove it"):
        SPSAdam(parameters((2,)), d_coef=2)


def test_arguments_may_be_text_and_may_be_those_of_adamw_or_prodigy():
    typed = {"lr": 0.5, "betas": ("average", 0.9), "eps": 1e-6, "safeguard": False, "warmup_steps": 3}
    text = {"lr": "0.5", "betas": "average,0.9", "eps": " 1e-6", "safeguard": "false", "warmup_steps": "3"}
    others = {"fused": "True", "amsgrad": False, "decouple": "True", "safeguard_warmup": True}
    optimizer = SPSAdam(parameters((2,)), **text, **others, state_dtype="bf16", target="0.25", fresh="None")
    assert optimizer.defaults == SPSAdam(parameters((2,)), **typed).defaults
    assert (optimizer.state_dtype, optimizer.target, optimizer.fresh) == (torch.bfloat16, 0.25, None)
    with pytest.raises(ValueError, match="decouple='False' has no counterpart"):
        SPSAdam(parameters((2,)), decouple="False")
    with pytest.raises(ValueError, match="Adam learning rate"):
        SPSAdam(parameters((2,)), lr="1e-4")


@pytest.mark.parametrize("own", [{"max_step": 0.1}, {"target": 1.0}, {"betas": (0.9, 0.99)}, {"lr": -1}])
def test_a_group_is_refused_what_it_cannot_have(own):
    optimizer = SPS(parameters((2,)))
    with pytest.raises(ValueError, match=next(iter(own))):
        optimizer.add_param_group({"params": parameters((2,)), **own})
    assert len(optimizer.param_groups) == 1


def test_only_the_largest_lr_at_construction_is_judged(rule):
    a, b, c = parameters((2,), (2,), (2,))
    with pytest.raises(ValueError, match=r"lr=0\.0003 looks like an Adam learning rate.*1\.0"):
        rule([a], 3e-4)
    with pytest.raises(ValueError, match="Adam learning rate"):
        rule([{"params": [a], "lr": 1e-3}])
    optimizer = rule([{"params": [a], "lr": 1e-4}, {"params": [b]}])
    optimizer.add_param_group({"params": [c], "lr": 1e-5})
    optimizer.param_groups[1]["lr"] = 1e-6
    optimizer.load_state_dict(optimizer.state_dict())
    assert [group["lr"] for group in optimizer.param_groups] == [1e-4, 1e-6, 1e-5]


@pytest.mark.parametrize("lr_is_tensor", [False, True])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda t: t / 4),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=8),
    ],
)
def test_a_scheduler_shapes_the_step(place, schedule, lr_is_tensor):
    params = parameters((20,), device=place.device)
    optimizer, reference = with_reference(SPSAdam, params, place.backend, warmup_steps=0)
    scheduler, group = schedule(optimizer), optimizer.param_groups[0]
    if lr_is_tensor:
        group["lr"] = torch.tensor(group["lr"], device=place.device)
    for _ in range(5):
        give_gradients(params)
        reference.groups[0].update(lr=float(group["lr"]), betas=group["betas"])
        step_both(optimizer, reference, 2.0)
        scheduler.step()
    assert_follows(optimizer, reference)


def test_a_group_at_lr_zero_acts_as_frozen(rule):
    results = []
    for frozen in (True, False):
        torch.manual_seed(0)
        trained, other = parameters((20,), (30,))
        optimizer = rule([{"params": [trained]}, {"params": [other], "lr": 0.0}], weight_decay=0.1)
        for _ in range(3):
            give_gradients([trained, other])
            other.grad = None if frozen else other.grad
            optimizer.step(loss=2.0)
        results.append(torch.cat([trained, other]))
    assert torch.equal(*results)


def test_a_value_that_goes_bad_later_is_refused_at_the_step():
    params = parameters((2,))
    optimizer = SPS(params)
    optimizer.param_groups[0]["lr"] = -0.1
    give_gradients(params)
    with pytest.raises(ValueError, match="lr="):
        optimizer.step(loss=1.0)
    assert stats(optimizer)["step"] == 0
