"""The snippets of the pages on the Trainer and on targets run."""

import pytest
import torch
from datasets import Dataset

from sps_triton import stats
from tests import language
from tests.adapters import hosts
from tests.test_docs import snippets

SNIPPETS = [snippet for page in ("trainer", "targets") for snippet in snippets(f"docs/{page}.md")]


@pytest.mark.usefixtures("hosts_on_the_cpu")
@pytest.mark.parametrize("snippet", SNIPPETS, ids=range(len(SNIPPETS)))
def test_the_snippet_trains(snippet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    language.teacher().save_pretrained("gpt2")  # a folder comes before the Hub's model of that name
    tokens = torch.randint(2, language.VOCABULARY, (8, 6)).tolist()
    dataset = Dataset.from_dict({"input_ids": tokens, "labels": tokens})
    loader = torch.utils.data.DataLoader(dataset.with_format("torch"), 2)
    scope = {"model": language.model(), "args": hosts.arguments(), "dataset": dataset, "loader": loader}
    exec(snippet, scope)
    figures = stats(scope.get("opt") or scope["trainer"])
    assert figures["step"] >= 2
    assert (figures["target"] > 0) == ("gpt2" in snippet)
