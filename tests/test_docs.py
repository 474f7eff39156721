"""The snippets of the manual run, and its links lead somewhere."""

import re

import pytest
import torch
from accelerate.state import AcceleratorState
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from sps_triton import stats
from tests.launch import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", ["docs/reference.md", "docs/from-adamw.md"])
def test_the_snippets_train(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16))
    torch.save(model.state_dict(), "weights.pt")
    batches = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(16, (2, 2, 5))]
    scope = {"torch": torch, "model": model, "batches": batches, "batch": batches[0]}
    steps = 0
    for snippet in snippets(page):
        model.zero_grad()
        exec(snippet, scope)
        steps += stats(scope.pop("opt"))["step"] if "opt" in scope else 0
    assert steps >= 2


def test_the_line_in_the_readme_trains(tmp_path):
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16))
    args = TrainingArguments(tmp_path, max_steps=2, use_cpu=True, save_strategy="no", report_to="none")
    dataset = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(16, (16, 5))]
    scope = {"Trainer": Trainer, "model": model, "args": args, "dataset": dataset}
    (snippet,) = snippets("README.md")
    try:
        exec(snippet, scope)
        scope["trainer"].train()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert stats(scope["trainer"])["step"] == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        file = page.parent / path if path else page
        assert file.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]
