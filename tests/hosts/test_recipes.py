"""Each snippet of docs/recipes.md runs as it stands, and warns of nothing."""

import importlib
import json
import shlex
import sys
import warnings
from argparse import ArgumentParser
from functools import partial
from pathlib import Path

import pytest
import torch
from datasets import Dataset

from sps_triton import SPSAdam, run, stats
from sps_triton.optim import find_optimizer
from tests import language
from tests.hosts import hosts
from tests.hosts.trainer import test_sentence_transformers as sentences
from tests.problems import weights
from tests.test_docs import snippets

pytestmark = pytest.mark.usefixtures("hosts_on_the_cpu")

PAGE = "docs/recipes.md"


@pytest.fixture(autouse=True)
def _on_a_cpu_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # TRL asks for bf16 by default, which Transformers grants a CPU only with `use_cpu`.
    monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
    hosts.reset()


def given(snippet):
    """What the snippet takes for granted, and the module that it trains."""
    if "unet" in snippet:
        from diffusers import DDPMScheduler, UNet2DModel

        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        unet = UNet2DModel(4, block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks)
        scope = {"unet": unet, "noise_scheduler": DDPMScheduler(), "batches": torch.randn(3, 2, 3, 4, 4)}
        return {**scope, "torch": torch}, unet
    if "encoder" in snippet:
        loss = sentences.losses.MultipleNegativesRankingLoss(sentences.encoder())
        return {
            "encoder": loss.model,
            "pairs": Dataset.from_dict(sentences.PAIRS),
            "ranking_loss": loss,
        }, loss
    model, tokens = language.model(), torch.randint(2, language.VOCABULARY, (8, 6)).tolist()
    dataset = Dataset.from_dict({"input_ids": tokens, "labels": tokens})
    return {
        "model": model,
        "teacher": language.teacher(),
        "tokenizer": language.tokenizer(),
        "dataset": dataset,
        "held_out": dataset,
        "loader": torch.utils.data.DataLoader(dataset.with_format("torch"), 2),
        "prompts": Dataset.from_dict({"prompt": ["word2 word3"] * 8}),
        "reward": lambda completion_ids, **_: [ids[0] % 2 for ids in completion_ids],
    }, model


@pytest.mark.parametrize("place", range(len(snippets(PAGE))))
def test_the_recipe_trains(place):
    scope, module = given(snippet := snippets(PAGE)[place])
    start = weights(module)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exec(snippet, scope)
    optimizer = find_optimizer(scope.get("opt") or scope["trainer"])
    assert type(optimizer) is SPSAdam and stats(optimizer)["step"] >= 2
    assert (weights(module) != start).float().mean() > 0.5
    assert not [each.message for each in caught if "SPSAdam" in str(each.message)]


def test_trls_command_line_takes_the_yaml_file(monkeypatch):
    for saved in (language.model(), language.tokenizer()):
        saved.save_pretrained("distilbert/distilgpt2")  # a folder comes before the Hub's model of that name
    Path("corpus").mkdir()
    Dataset.from_dict({"text": ["word2 word3 word4"] * 8}).to_json("corpus/train.jsonl")
    Path("sft.yaml").write_text(snippets(PAGE, "yaml")[0])
    monkeypatch.setattr(sys, "argv", ["run"])
    run.main(shlex.split(snippets(PAGE, "bash")[0].removeprefix("python -m sps_triton.run")))
    saved = torch.load("run/checkpoint-3/optimizer.pt", weights_only=True)
    assert {group["optimizer"] for group in saved["param_groups"]} == {"SPSAdam"}
    assert {state["exp_avg"].dtype for state in saved["state"].values()} == {torch.bfloat16}
    assert json.loads(Path("run/checkpoint-3/trainer_state.json").read_text())["global_step"] == 3


def test_a_kohya_style_command_gives_the_run_of_typed_arguments():
    from accelerate import Accelerator

    parser = ArgumentParser()
    parser.add_argument("--optimizer_type")
    parser.add_argument("--optimizer_args", nargs="*")
    for rate in ("--learning_rate", "--text_encoder_lr"):
        parser.add_argument(rate, type=float)
    args = parser.parse_args(snippets(PAGE, "bash")[1].replace("\\\n", "").split())
    module, _, name = args.optimizer_type.rpartition(".")
    keywords = dict(pair.split("=") for pair in args.optimizer_args)
    named = partial(getattr(importlib.import_module(module), name), lr=args.learning_rate, **keywords)

    def trained(make, rate):
        hosts.reset()
        network = language.model()
        groups = [
            {"params": network.model.parameters(), "lr": rate},
            {"params": network.lm_head.parameters()},
        ]
        return hosts.accelerate_loop(Accelerator(), "zero", network=network, optimizer=make(groups))

    language.assert_identical(
        trained(named, args.text_encoder_lr), trained(partial(SPSAdam, weight_decay=0.01), 0.5)
    )
