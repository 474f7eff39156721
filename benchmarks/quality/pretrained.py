"""Pretrained models, cut down until fine-tuning one takes seconds on a CPU core."""

import copy
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.quality import data

PYTHIA = "EleutherAI/pythia-14m"
BERT = "google/bert_uncased_L-2_H-128_A-2"


def keep_tokens(model: Any, used: Tensor) -> None:
    """Drop the embedding rows of tokens that the text lacks: they would be most of a small model's cost."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = head is not None and head.weight is embedding.weight
    embedding.weight = nn.Parameter(embedding.weight.detach()[used])
    if head is not None:
        head.weight = embedding.weight if tied else nn.Parameter(head.weight.detach()[used])


@cache
def _language_model(name: str, path: Path, validation: int) -> tuple[nn.Module, data.Split]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = torch.tensor(AutoTokenizer.from_pretrained(name)(data.read_text(path)[:90_000]).input_ids)
    used, ids = ids.unique(return_inverse=True)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.config.use_cache = False
    keep_tokens(model, used)
    return model.eval(), data.shuffled_split(data.windows(ids, 32), validation=validation)


def language_model(name: str, path: Path, validation: int) -> tuple[nn.Module, data.Split]:
    model, split = _language_model(name, path, validation)
    return copy.deepcopy(model), split


def with_lora(model: Any, rank: int) -> nn.Module:
    from peft import LoraConfig, get_peft_model

    transposed = model.config.model_type == "gpt2"
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=transposed)
    return get_peft_model(model, config).eval()


@cache
def _encoder(name: str, path: Path, classes: int) -> tuple[nn.Module, data.Split]:
    from transformers import BertModel, BertTokenizer

    passages, labels = data.articles(path, classes, words=16)
    tokenize = BertTokenizer.from_pretrained(name)
    ids = tokenize(passages, max_length=16, truncation=True, padding=True, return_tensors="pt").input_ids
    used, ids = ids.unique(return_inverse=True)
    model = BertModel.from_pretrained(name)
    keep_tokens(model, used)
    return model.eval(), data.shuffled_split(ids, labels, validation=1024)


class Classifier(nn.Module):
    def __init__(self, encoder: Any, classes: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.config.hidden_size, classes)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.encoder(ids).pooler_output)


def article_classifier(name: str, path: Path, classes: int) -> tuple[nn.Module, data.Split]:
    encoder, split = _encoder(name, path, classes)
    return Classifier(copy.deepcopy(encoder), classes), split
