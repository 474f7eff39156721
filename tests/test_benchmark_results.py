"""Stored results name their source, outlast a cut, and are not made twice."""

import json
import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from benchmarks.gpu import __main__ as stages
from benchmarks.gpu import quality, report, training
from benchmarks.gpu.journal import Journal, read
from benchmarks.gpu.tasks import STAGES, Task
from benchmarks.source import fingerprint
from benchmarks.speed import record
from benchmarks.speed import report as speed_report

CPU = torch.device("cpu")
CODE = 'def f(x, *, y=0):\n    """Adds."""\n    return f"{x + y:{y}}", {**x}\n'


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ('"""Adds."""', "# Sums.", True),
        ("x + y", "(x+y)", True),
        ("y=0", "\n    y = 0x0,\n", True),
        ("y=0", "y=0.0", False),
        ("y=0", "y=None", False),
        ("y=0", "y", False),
        ("x + y", "y + x", False),
        ("{**x}", "{None: x}", False),
    ],
)
def test_a_fingerprint_follows_the_code_alone(tmp_path, old, new, same):
    file = tmp_path / "code.py"
    file.write_text(CODE)
    before = fingerprint(tmp_path)
    file.write_text(CODE.replace(old, new))
    assert (fingerprint(tmp_path) == before) == same


def test_a_fingerprint_is_the_one_that_python_3_12_gives(tmp_path):
    (tmp_path / "code.py").write_text(CODE)
    assert fingerprint(tmp_path) == "72c69d1a6f7e"


def test_a_journal_goes_on_after_a_cut_in_a_line(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"n":1}\n{"n":')
    Journal(tmp_path / "a.jsonl").add({"n": 2})
    for n in (3, 4):
        Journal(tmp_path / "out" / "a.jsonl", earlier=tmp_path).add({"n": n})
    assert [row["n"] for row in read(tmp_path / "out" / "a.jsonl")] == [1, 2, 3, 4]


@pytest.fixture
def compare(tmp_path):
    """As a new start of a stage does, with the results of the earlier ones."""
    texts = tmp_path / "texts"
    texts.mkdir()
    (texts / "code").write_text("".join(f"x{i} = {2 * i}\n" for i in range(2000)))
    (texts / "prose").write_text("".join(f"Twice {i} is {2 * i}. " for i in range(2000)))

    def start(task):
        (texts / "base.pt").unlink(missing_ok=True)
        with ThreadPoolExecutor(1) as pool:
            quality.Runs(Journal(tmp_path / "size.jsonl"), pool, texts, CPU).compare("task", task)
        return read(tmp_path / "size.jsonl")

    return start


def test_a_fine_tune_is_swept_and_traced(compare):
    task = STAGES["size"]["LoRA fine-tune"].toy()
    rows = compare(task)
    losses = {row["lr"]: row["validation_loss"] for row in rows if row["optimizer"] == "AdamW"}
    assert min(losses) < min(losses, key=losses.get) < max(losses)
    assert sorted(row["lr"] for row in rows if row["optimizer"] == "SPSAdam") == [0.5, 1, 2]
    for row in rows:
        assert {len(values) for values in row["trace"].values()} == {task.steps}
        assert row["trace"].keys() >= {"loss", "step_size", "grad_norm", "grad_l1_norm"}
    # Every run starts from the same trained weights, so the two ways to measure a step must agree.
    for key in ("loss", "grad_norm", "grad_l1_norm"):
        firsts = [row["trace"][key][0] for row in rows]
        assert firsts == pytest.approx([firsts[0]] * len(rows), rel=2e-3)
    assert rows[0]["trace"]["loss"][0] < math.log(256) - 0.1


def test_micro_batches_add_up_to_the_batch(compare, tmp_path, monkeypatch):
    run = training.Run(replace(Task().toy(), batch=96), "SPSAdam", 1.0)
    monkeypatch.setattr(training, "MICRO_BATCH", 64 * run.task.length)
    split = training.train(run, tmp_path / "texts", CPU)
    monkeypatch.setattr(training, "MICRO_BATCH", 96 * run.task.length)
    whole = training.train(run, tmp_path / "texts", CPU)
    for key in ("loss", "grad_norm"):
        assert split["trace"][key] == pytest.approx(whole["trace"][key], rel=1e-2)


def test_only_what_a_change_outdates_is_run_again_and_the_table_says_so(compare, tmp_path, monkeypatch):
    made = []

    def train(run, *_):
        made.append(run.optimizer)
        return {"validation_loss": 2 + (math.log2(run.lr) + 6) ** 2 / 100, "seconds": 0}

    monkeypatch.setattr(training, "train", train)
    task = Task(rate=2**-8)
    rows = compare(task)
    assert made.count("AdamW") == 5
    assert "| 0.015625 | 2.000 | 2.250 (+12.5%) | 2.360 (+18.0%) | 2.490 (+24.5%) |" in report.table(rows)
    assert "sweep unfinished" in report.table(rows[:-1])
    made.clear()
    assert record.OLDER not in report.table(compare(task)) and not made

    monkeypatch.setitem(quality.store.ARITHMETIC, "ours", [__file__])
    assert record.OLDER in report.table(rows)
    assert record.OLDER not in report.table(compare(task)) and made == ["SPSAdam"] * 3
    (tmp_path / "texts" / "code").write_text("other text")
    compare(task)
    assert made.count("AdamW") == 5


def test_a_failed_run_loses_no_other(compare, tmp_path, monkeypatch):
    monkeypatch.setattr(
        training, "train", lambda run, *_: {"validation_loss": 1 / (run.lr - 1), "seconds": 0}
    )
    with pytest.raises(ZeroDivisionError):
        compare(Task())
    assert len(read(tmp_path / "size.jsonl")) == 5


def test_a_table_of_timings_from_an_older_source_says_so(tmp_path, monkeypatch, capsys):
    row = {"interface": "Trainer", "model": "tiny", "optimizer": "SPS", "speedup": 1.0}
    path = record.save(tmp_path, "hosts", CPU, [row])
    monkeypatch.setattr(sys, "argv", ["report", f"--results={tmp_path}"])
    for change in ({}, {"source": "another"}):
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
        speed_report.main()
        assert (record.OLDER in capsys.readouterr().out) == bool(change)


def test_a_stage_that_runs_out_of_time_leaves_no_worker(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        stage = ["bash", "-c", '(trap "" INT; echo started; sleep 20 && echo alive) > "$0" & wait', str(pipe)]
        assert stages.run(stage, dict(os.environ), seconds=1) == "ran out of time"
        os.set_blocking(reader.fileno(), True)
        assert reader.read() == b"started\n"
