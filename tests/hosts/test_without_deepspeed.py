"""Most users of the Trainer have none of the other hosts installed."""

import sys

from sps_triton import SPSAdam, Teacher, stats
from tests.launch import on_ranks


def train_with_the_others_hidden():
    sys.modules.update(dict.fromkeys(["deepspeed", "trl", "peft", "datasets"]))
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model, teacher = (GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16)) for _ in "ab")
    args = TrainingArguments("out", max_steps=2, use_cpu=True, save_strategy="no", report_to="none")
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(16, (16, 5))]
    optimizer = SPSAdam(model.parameters(), target=Teacher(teacher))
    Trainer(model, args, train_dataset=data, optimizers=(optimizer, None)).train()
    return stats(optimizer)


def test_the_trainer_line_needs_only_transformers_and_accelerate():
    (figures,) = on_ranks(train_with_the_others_hidden, 1)
    assert figures["step"] == 2 and figures["target"] > 0
