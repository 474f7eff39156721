"""The Trainer of sentence-transformers, whose losses have parameters and call backward themselves."""

import pytest
import torch
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer import losses, modules
from sentence_transformers.sentence_transformer.modules.tokenizer import WhitespaceTokenizer

from sps_triton import SPSAdam, stats
from sps_triton.hosts.trainer import use_optimizer
from tests.hosts import hosts
from tests.problems import weights

pytestmark = pytest.mark.usefixtures("hosts_on_the_cpu")

WORDS = [f"w{i}" for i in range(16)]
PAIRS = {"first": WORDS, "second": WORDS[5:] + WORDS[:5]}


def encoder():
    torch.manual_seed(0)
    words = modules.WordEmbeddings(WhitespaceTokenizer(WORDS), torch.randn(16, 6), update_embeddings=True)
    return SentenceTransformer(modules=[words, modules.Pooling(6), modules.Dense(6, 6)], device="cpu")


def trained(loss, columns, given, **changes):
    changes.update(per_device_train_batch_size=4, gradient_accumulation_steps=2, num_train_epochs=2)
    args = hosts.arguments(SentenceTransformerTrainingArguments, **changes)
    made = SentenceTransformerTrainer(loss.model, args, Dataset.from_dict(columns), loss=loss, **given)
    made.train()
    assert stats(made)["step"] == 4
    return made


def classifier_run(way, **changes):
    loss = losses.SoftmaxLoss(encoder(), 6, 2)
    start = weights(loss.classifier)
    given = {
        "whole": {"optimizers": (SPSAdam(loss.parameters()), None)},
        "model": {"optimizers": (SPSAdam(loss.model.parameters()), None)},
        "factory": {"optimizer_cls_and_kwargs": (SPSAdam, {})},
    }
    use_optimizer(SPSAdam if way == "launcher" else None)
    try:
        made = trained(loss, {**PAIRS, "label": [0, 1] * 8}, given.get(way, {}), **changes)
    finally:
        use_optimizer(None)
    assert (weights(loss.classifier) != start).all()
    return made


@pytest.mark.parametrize("way", ["model", "factory", "launcher"])
def test_a_classifier_outside_the_model_is_trained(way):
    found, wanted = (weights(classifier_run(each, weight_decay=0.1).loss) for each in (way, "whole"))
    torch.testing.assert_close(found, wanted)


def test_a_rate_for_some_parameters_keeps_its_ratio():
    made = classifier_run("factory", learning_rate=2e-5, learning_rate_mapping={"classifier": 6e-5})
    rates = {p: group["initial_lr"] for group in made.optimizer.param_groups for p in group["params"]}
    assert [rates[p] for p in made.loss.parameters()] == pytest.approx([1, 1, 1, 3, 3])


def test_a_cached_loss_trains_as_the_plain_one_does():
    pair = [
        losses.CachedMultipleNegativesRankingLoss(encoder(), mini_batch_size=2),
        losses.MultipleNegativesRankingLoss(encoder()),
    ]
    for loss in pair:
        trained(loss, PAIRS, {"optimizer_cls_and_kwargs": (SPSAdam, {})})
    assert not torch.equal(weights(pair[0]), weights(encoder()))
    torch.testing.assert_close(*map(weights, pair))
