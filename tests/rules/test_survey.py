"""What the default rule reads from the weights before its first step."""

import copy

import pytest
import torch
from torch import nn

from benchmarks.quality import models
from sps_triton import SPSAdam, sharding, stats
from sps_triton.engine.survey import survey
from tests import language
from tests.problems import give_gradients


def found(parameters):
    ranks = sharding.Ranks()
    parts = [part for p in parameters if p.requires_grad for part in sharding.parts(p, ranks, False)]
    return survey(parts, ranks, torch.device("cpu"))


def drawn_by(initialise):
    model = models.GPT(96, 32, 64, 2)
    for weight in model.parameters():
        if weight.ndim > 1:
            initialise(weight)
    return model


def trained(model, steps=150):
    """By Adam, on a sequence that can be learned."""
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        models.next_token_loss(model, (torch.randint(48, (4, 1)) + 5 * torch.arange(9)) % 48).backward()
        optimizer.step()
    model.zero_grad()
    return model


def with_zeroed_branches():
    model = models.GPT(96, 32, 64, 1, llama=True, tied=True)
    nn.init.zeros_(model.blocks[0].mlp_out.weight)
    return model


UNTRAINED = {
    "GPT-2's": lambda: models.GPT(96, 32, 48, 2),
    "torch's": lambda: models.GPT(96, 32, 48, 2, "torch"),
    "bf16": lambda: models.GPT(96, 32, 256, 1, llama=True).bfloat16(),
    "cut at 2σ": lambda: drawn_by(lambda w: nn.init.trunc_normal_(w, std=0.02, a=-0.04, b=0.04)),
    "cut at 3σ": lambda: drawn_by(lambda w: nn.init.trunc_normal_(w, std=0.02, a=-0.06, b=0.06)),
    "orthogonal": lambda: drawn_by(nn.init.orthogonal_),
    "zeroed branches": with_zeroed_branches,
    "MLP": lambda: models.mlp(6, 17, 3),
    "convnet": lambda: models.convnet(16, 3, normed=True),
    "zeros": lambda: nn.ParameterList([torch.zeros(8)]),
    **{kind: lambda kind=kind: language.model(kind) for kind in ("llama", "gpt2", "t5", "gemma2")},
}


@pytest.mark.parametrize("name", UNTRAINED)
def test_untrained_weights_are_fresh(name):
    for seed in range(3):
        torch.manual_seed(seed)
        assert found(UNTRAINED[name]().parameters()).fresh


@pytest.mark.parametrize("llama", [False, True])
@pytest.mark.parametrize("init", ["gpt2", "torch"])
def test_trained_weights_are_not_even_with_a_new_head_or_an_adapter(init, llama):
    body = trained(models.GPT(48, 8, 32, 1, init, llama))
    kinds = [body, models.with_new_head(copy.deepcopy(body)), models.with_lora(copy.deepcopy(body), 4)]
    results = [found(model.parameters()) for model in kinds]
    assert [(each.fresh, each.adapter) for each in results] == [(False, False), (False, False), (False, True)]


def cap_for(shapes):
    parts = [sharding.Part(torch.ones(1), shape, torch.Size(shape).numel(), (), 1) for shape in shapes]
    weights = survey(parts, sharding.Ranks(), torch.device("cpu"))._replace(told=True)
    return SPSAdam.RULE.start(weights, {})["cap"]


def gpt(layers, width):
    block = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width), *[(width,)] * 8]
    return [(50257, width), (2048, width), *block * layers]


def llama(layers, width, hidden, keys):
    block = [(width, width), (keys, width), (keys, width), (width, width), *[(hidden, width)] * 3]
    return [(32000, width), (32000, width), *[*block, (width,), (width,)] * layers]


PUBLISHED = {
    "GPT-3 125M": (gpt(12, 768), 6e-4),
    "GPT-3 1.3B": (gpt(24, 2048), 2e-4),
    "GPT-3 6.7B": (gpt(32, 4096), 1.2e-4),
    "GPT-3 175B": (gpt(96, 12288), 6e-5),
    "Pythia 160M": (gpt(12, 768), 6e-4),
    "Pythia 1B": (gpt(16, 2048), 3e-4),
    "Pythia 6.9B": (gpt(32, 4096), 1.2e-4),
    "Llama 2 7B": (llama(32, 4096, 11008, 4096), 3e-4),
    "Llama 2 70B": (llama(80, 8192, 28672, 1024), 1.5e-4),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_cap_is_within_three_times_the_published_rate(name):
    shapes, rate = PUBLISHED[name]
    assert 1 / 3 < cap_for(shapes) / rate < 3


def test_experts_and_their_router_hardly_change_the_cap():
    attention = [(4096, 4096)] * 4
    mixture = [*attention, (8, 4096), (8, 28672, 4096), (8, 4096, 14336)]
    assert cap_for(mixture) == pytest.approx(cap_for(attention), rel=0.2)


def test_a_trained_body_that_joins_a_new_head_is_not_taken_for_fresh():
    model = models.with_new_head(trained(models.GPT(48, 8, 32, 1))).requires_grad_(False)
    optimizer, seen = SPSAdam(model.parameters()), []
    for thawed in (model.head, model):
        give_gradients(thawed.requires_grad_().parameters())
        optimizer.step(loss=2.0)
        seen.append(stats(optimizer)["fresh"])
    assert seen == [True, False]


@pytest.mark.parametrize("told", [None, False])
def test_a_resumed_run_stays_fresh_unless_told_otherwise(told):
    model = models.GPT(48, 8, 32, 1)
    give_gradients(model.parameters())
    first = SPSAdam(model.parameters())
    first.step(loss=2.0)
    resumed = SPSAdam(trained(model).parameters(), fresh=told)
    resumed.load_state_dict(first.state_dict())
    give_gradients(model.parameters())
    resumed.step(loss=2.0)
    assert stats(resumed)["fresh"] is (told is None)


def test_a_convolution_is_wider_by_the_fourth_root_of_its_taps():
    def width(layer):
        ranks = sharding.Ranks()
        return survey(sharding.parts(layer.weight, ranks, False), ranks, torch.device("cpu")).width

    assert width(nn.Conv2d(16, 64, 1)) == pytest.approx(32)
    assert width(nn.Conv2d(16, 64, 3)) == pytest.approx(32 * 3**0.5)
