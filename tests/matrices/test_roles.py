"""Which weights of real architectures take Muon's direction, and as which matrices."""

import re

import pytest
import torch
import transformers as t
from torch import nn

from sps_triton import SPSMuon
from sps_triton.matrices.roles import Stack, roles
from tests import language
from tests.matrices.problem import polar

SIZES = {"vocab_size": 48, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "pad_token_id": 0}


def hidden(model):
    found = roles(model)
    names = {
        re.sub(r".*\.\d+\.|\.weight$", "", name): found[p]
        for name, p in model.named_parameters()
        if p.ndim > 1
    }
    return {name: role.stack for name, role in names.items() if role.hidden}


def test_llama_whether_or_not_its_head_is_tied():
    expected = {f"self_attn.{letter}_proj": Stack(1, 16, 16) for letter in "qkvo"}
    expected |= {
        "mlp.gate_proj": Stack(1, 24, 16),
        "mlp.up_proj": Stack(1, 24, 16),
        "mlp.down_proj": Stack(1, 16, 24),
    }
    for tied in (False, True):
        assert hidden(language.model(tie_word_embeddings=tied)) == expected


def test_fused_layers_with_grouped_queries_and_a_gate():
    assert hidden(t.Phi3ForCausalLM(t.Phi3Config(num_key_value_heads=2, **SIZES))) == {
        "self_attn.qkv_proj": Stack(4, 8, 16),
        "self_attn.o_proj": Stack(1, 16, 16),
        "mlp.gate_up_proj": Stack(2, 24, 16),
        "mlp.down_proj": Stack(1, 16, 24),
    }


def test_a_wrapper_around_a_layer_changes_nothing():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = language.model("gpt2")
    before, attention = roles(model), model.transformer.h[0].attn
    attention.c_attn = checkpoint_wrapper(attention.c_attn)
    assert roles(model) == before


def test_stacked_experts():
    found = hidden(t.MixtralForCausalLM(t.MixtralConfig(num_key_value_heads=4, num_local_experts=3, **SIZES)))
    assert found["mlp.experts.gate_up_proj"] == Stack(6, 24, 16)
    assert found["mlp.experts.down_proj"] == Stack(3, 16, 24)


def test_adapters_tables_and_heads_are_not_hidden():
    adapted = language.with_lora(language.model())
    assert not any(role.hidden for weight, role in roles(adapted).items() if weight.requires_grad)
    vit = t.ViTForImageClassification(t.ViTConfig(image_size=8, patch_size=4, **SIZES))
    assert not [name for name in hidden(vit) if re.search("token|position|classifier", name)]
    assert hidden(vit)["vit.embeddings.patch_embeddings.projection"] == Stack(1, 16, 48)


def test_convolutions_and_torchs_attention():
    layers = {
        "plain": nn.Conv2d(4, 6, 3),
        "grouped": nn.Conv2d(6, 8, 3, groups=2),
        "depthwise": nn.Conv2d(8, 8, 3, groups=8),
        "norm": nn.LayerNorm((4, 4)),
        "attention": nn.MultiheadAttention(8, 2),
        "last": nn.Linear(8, 1),
    }
    assert hidden(nn.ModuleDict(layers)) == {
        "plain": Stack(1, 6, 36),
        "grouped": Stack(2, 4, 27),
        "attention.in_proj_weight": Stack(3, 8, 8),
        "attention.out_proj": Stack(1, 8, 8),
    }


@pytest.mark.parametrize(
    ("make", "name", "parts"),
    [
        (
            lambda: t.GPT2LMHeadModel(t.GPT2Config(**SIZES)),
            "transformer.h.0.attn.c_attn.weight",
            lambda w: w.chunk(3, 1),
        ),
        (
            lambda: t.GPTNeoXForCausalLM(t.GPTNeoXConfig(**SIZES)),
            "gpt_neox.layers.0.attention.query_key_value.weight",
            lambda w: [part.flatten(0, 1) for part in w.view(4, 3, 4, 16).unbind(1)],
        ),
    ],
)
def test_an_interleaved_query_key_and_value_are_each_orthogonalised(make, name, parts):
    model = make()
    weight, optimizer = model.get_parameter(name), SPSMuon(model)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    before = weight.detach().clone()
    optimizer.step(loss=1.0)
    for step, gradient in zip(parts(before - weight.detach()), parts(weight.grad), strict=True):
        expected = polar(gradient).float()
        torch.testing.assert_close(step / step.norm(), expected / expected.norm(), atol=1e-4, rtol=0)
