"""The snippets of the manual run, and its links lead somewhere."""

import re
import subprocess
from pathlib import Path

import pytest
import torch
from datasets import Dataset

from sps_triton import FUVAL, SPS, requeue, stats
from sps_triton.cli import main
from sps_triton.targets import bounds
from tests import language
from tests.hosts import hosts
from tests.integrations.jobs import run_script
from tests.launch import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PLAIN = ["docs/reference.md", "docs/from-adamw.md", "docs/muon.md"]
HOSTED = ["README.md", "docs/trainer.md", "docs/targets.md"]


def snippets(page, kind="python"):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{kind}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_no_page_has_python_that_is_not_run():
    # tests/hosts/deepspeed/test_binding.py and tests/hosts/test_recipes.py run the last two.
    run = {*PLAIN, *HOSTED, "docs/methods.md", "docs/launchers.md", "docs/deepspeed.md", "docs/recipes.md"}
    assert {str(page.relative_to(ROOT)) for page in PAGES if snippets(page)} == run


@pytest.mark.parametrize("page", PLAIN)
def test_the_plain_loops_train(page):
    model = language.model()
    torch.save(model.state_dict(), "weights.pt")
    batches = [language.collate([row]) for row in language.rows(2)]
    scope = {"torch": torch, "model": model, "batches": batches, "batch": batches[0]}
    steps = 0
    for snippet in snippets(page):
        model.zero_grad()
        exec(snippet, scope)
        steps += stats(scope.pop("opt"))["step"] if "opt" in scope else 0
    assert steps >= 2


@pytest.mark.usefixtures("hosts_on_the_cpu")
@pytest.mark.parametrize(("page", "place"), [(p, i) for p in HOSTED for i in range(len(snippets(p)))])
def test_the_snippet_with_a_host_trains(page, place):
    from transformers import Trainer

    snippet = snippets(page)[place]
    language.teacher().save_pretrained("gpt2")  # a folder comes before the Hub's model of that name
    tokens = torch.randint(2, language.VOCABULARY, (8, 6)).tolist()
    dataset = Dataset.from_dict({"input_ids": tokens, "labels": tokens})
    loader = torch.utils.data.DataLoader(dataset.with_format("torch"), 2)
    scope = {"model": language.model(), "args": hosts.arguments(), "dataset": dataset, "loader": loader}
    if page == "README.md":  # it shows the changed line alone
        scope["Trainer"], snippet = Trainer, snippet + "trainer.train()"
    exec(snippet, scope)
    figures = stats(scope.get("opt") or scope["trainer"])
    assert figures["step"] >= 2
    assert (figures["target"] > 0) == ("gpt2" in snippet)


def test_the_snippets_of_the_methods_run():
    surrogate, fuval, closed_form = snippets("docs/methods.md")
    model, features, rows = torch.nn.Linear(3, 1), torch.randn(8, 3), torch.tensor([1, 2])
    scope = {"FUVAL": FUVAL, "SPS": SPS, "bounds": bounds, "model": model, "x": model.weight, "rows": rows}
    scope |= {"dataset": features, "features": features, "best_reward": 1.0, "reward": torch.full((2,), 0.25)}
    scope["surrogate"] = model(features[rows]).mean()
    exec(surrogate, scope)
    assert scope["loss"].item() == 0.75
    for snippet in (fuval, closed_form):
        exec(snippet, scope)
        assert stats(scope["opt"])["step_size"] > 0


def test_the_loop_saves_and_leaves_at_the_time_limit(tmp_path, monkeypatch):
    class Engine:
        save_checkpoint = staticmethod(lambda folder: folder.mkdir())

    monkeypatch.setenv(requeue.FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(requeue, "_watch", requeue._Watch())
    (tmp_path / requeue.TIME_IS_UP).touch()
    (snippet,) = snippets("docs/launchers.md")
    with pytest.raises(SystemExit):
        exec(snippet, {"engine": Engine(), "folder": tmp_path / "saved"})
    assert (tmp_path / "saved").exists() and (tmp_path / requeue.UNFINISHED).exists()


def replay(block):
    """Bash reads the block, and its Python commands run in this process, which has the imports."""
    report = 'report() { printf "%s\\t" "$@"; echo; }; python() { report "$@"; }; pip() { :; }\n'
    report += 'sps-triton() { report sps-triton "$@"; }\n'
    for line in subprocess.check_output(["bash", "-e", "-c", report + block], text=True).splitlines():
        program, *arguments = line.split("\t")[:-1]
        if program == "sps-triton":
            assert main(arguments) == 0
        else:
            run_script(program.removeprefix("integrations/"), *arguments)


@pytest.mark.usefixtures("hosts_on_the_cpu")
def test_the_commands_on_targets_run(tmp_path):
    for name in ("gpt2", "distilbert/distilgpt2"):
        language.teacher().save_pretrained(name)
        language.tokenizer().save_pretrained(name)
    (tmp_path / "book.txt").write_text("word2 word3 word4 word5 " * 200)
    scoring, whole_run = snippets("docs/targets.md", "bash")
    replay(whole_run)
    assert (tmp_path / "live/model.safetensors").exists() and (tmp_path / "stored/model.safetensors").exists()
    Path("scored").rename("earlier")
    Dataset.from_dict({"text": ["word2 word3 word4"]}).to_json("corpus.jsonl")
    replay(scoring)
    assert "teacher_loss" in Dataset.load_from_disk("scored").column_names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        file = page.parent / path if path else page
        assert file.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]
