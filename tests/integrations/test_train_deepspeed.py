"""The script behind `make train`, on two ranks."""

import contextlib
import io
import json
import math
import re
import runpy
from collections import Counter
from pydoc_data.topics import topics
from unittest import mock

import pytest

from tests.hosts.deepspeed.rounds import launch
from tests.launch import ROOT

SCRIPT = ROOT / "integrations/train_deepspeed.py"
RULES = ("SPS", "SPSIMA", "SPSAdam", "SPSMuon")
TEXT = "Zoë écrit à Søren.\nIl répond « très bien ».\n" * 40


def output_of(*arguments):
    with (
        mock.patch("sys.argv", [str(SCRIPT), *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        try:
            runpy.run_path(str(SCRIPT), run_name="__main__")
        except SystemExit as exit:
            return str(exit)
    return output.getvalue()


def from_the_validation_loss(output):
    return output[output.index("validation loss") :]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("train")
    config = json.loads((SCRIPT.parent / "deepspeed/zero2.json").read_text())
    optimizer = {"type": "SPS", "params": {"warmup_steps": 5}}
    small = {**config, "optimizer": optimizer, "train_micro_batch_size_per_gpu": 4}
    (folder / "config").write_text(json.dumps(small), encoding="utf-8-sig")
    (folder / "clean").write_text(TEXT, encoding="utf-8")
    (folder / "windows").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    (folder / "latin").write_text(TEXT, encoding="latin-1")
    (folder / "short").write_text("Too short.")
    run = folder / "run"
    commands = {rule: ["--config", folder / "config", "--optimizer", rule, "--steps", 100] for rule in RULES}
    commands["saved"] = ["--text", folder / "clean", "--steps", 4, "--output", run, "--save-every", 2]
    rounds = [(2, {name: (output_of, *command)}) for name, command in commands.items()]
    rounds.append((1, {"rewind": (type(run).write_text, run / "latest", "global_step2")}))
    rounds.append((2, {"resumed": (output_of, "--text", folder / "windows", "--steps", 4, "--output", run)}))
    bad = {name: (output_of, "--text", folder / name) for name in ("latin", "short", "missing")}
    rounds.append((1, {**bad, "not json": (output_of, "--config", folder / "short")}))
    return launch(*rounds, imports=["transformers.models.gpt2.modeling_gpt2"])


@pytest.mark.parametrize("rule", RULES)
def test_each_type_learns_more_than_the_letters_frequencies(results, rule):
    text = "\n".join(topics.values())
    counts = Counter(text[-len(text) // 10 :])
    entropy = -sum(n * math.log(n / counts.total()) for n in counts.values()) / counts.total()
    output = results[rule][0]
    assert f"{rule} under ZeRO-2, on 2 × cpu" in output
    assert float(re.search(r"validation loss (\S+)", output)[1]) < entropy


def test_a_run_resumes_to_the_same_end_also_from_a_file_with_a_bom_and_crlf(results):
    assert "resumed at step 2" in results["resumed"][0]
    assert from_the_validation_loss(results["resumed"][0]) == from_the_validation_loss(results["saved"][0])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("latin", "not UTF-8"),
        ("short", "at least 640"),
        ("missing", "No such file"),
        ("not json", "not valid JSON"),
    ],
)
def test_a_bad_file_gets_its_cause(results, name, words):
    assert words in results[name][0]
