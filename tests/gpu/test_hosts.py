"""The Trainer and Accelerate on one GPU, against the plain loop on the CPU.

Without a GPU they run on the CPU, so that they are in order when one is at hand.
"""

import gc

import pytest
import torch

from sps_triton import Column, SPSAdam, Teacher, stats
from sps_triton.targets.scoring import workers
from tests import language
from tests.hosts import hosts
from tests.language import assert_same_run

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_a_card = pytest.mark.skipif(DEVICE == "cpu", reason="Accelerate scales a loss only on a GPU")


@pytest.fixture(autouse=True)
def _one_gpu_with_its_kernels(monkeypatch, request):
    from transformers import TrainingArguments

    monkeypatch.setitem(language.OPTIONS, "backend", "auto")
    if DEVICE == "cpu":
        request.getfixturevalue("hosts_on_the_cpu")
    else:
        monkeypatch.setattr(TrainingArguments, "n_gpu", 1)
    yield
    hosts.reset()
    gc.unfreeze()


def test_a_teacher_on_the_cpu_follows_the_student():
    teacher = Teacher(language.teacher())
    run = hosts.train(hosts.trainer(teacher))
    assert teacher.model.device.type == DEVICE
    assert_same_run(run, hosts.expected("teacher"), tolerance=1e-3)


def test_a_teacher_that_was_put_on_the_cpu_stays_there(tmp_path):
    language.teacher().save_pretrained(tmp_path)
    teacher = Teacher(tmp_path, device_map="cpu")
    run = hosts.train(hosts.trainer(teacher))
    assert teacher.model.device.type == "cpu"
    assert_same_run(run, hosts.expected("teacher"), tolerance=1e-3)


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("bf16", torch.bfloat16), pytest.param("fp16", torch.float16, marks=needs_a_card)],
)
def test_mixed_precision_loads_the_teacher_in_that_type(precision, dtype, tmp_path):
    language.teacher().save_pretrained(tmp_path)
    teacher = Teacher(tmp_path)
    made = hosts.trainer(teacher, args={precision: True})
    if precision == "fp16":
        made.accelerator.scaler = torch.amp.GradScaler(init_scale=256.0, growth_interval=2)
    run = hosts.train(made)
    assert (teacher.model.device.type, teacher.model.dtype) == (DEVICE, dtype)
    assert_same_run(run, hosts.expected("teacher"), tolerance=0.05)


@needs_a_card
def test_fp16_overflows_are_skipped_and_their_losses_dropped():
    from accelerate import Accelerator

    hosts.reset()
    host, network = Accelerator(mixed_precision="fp16"), language.model()
    host.scaler = torch.amp.GradScaler(init_scale=2.0**30, backoff_factor=2.0**-10)
    network, optimizer = host.prepare(
        network, SPSAdam(network.parameters(), target=Teacher(language.teacher()))
    )
    batch = language.collate(language.rows(4))
    while not stats(optimizer)["step"] and stats(optimizer)["skipped"] < 4:
        loss = network(**{name: value.to(DEVICE) for name, value in batch.items()}).loss
        host.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    figures = stats(optimizer)
    assert figures["step"] == 1 <= figures["skipped"]
    assert figures["loss"] == pytest.approx(loss.item())
    assert figures["target"] == pytest.approx(language.teacher()(**batch).loss.item(), 5e-3)


def test_a_column_that_was_scored_on_the_gpu_and_a_resumed_run(tmp_path):
    language.teacher().save_pretrained(tmp_path / "teacher")
    teacher, rows = next(workers.copies(Teacher(tmp_path / "teacher"), None)), language.rows()
    assert teacher.model.device.type == DEVICE
    for row, record in zip(rows, workers.score_rows(teacher, rows, 64).tolist(), strict=True):
        row["teacher_loss"] = record
    args = {"output_dir": tmp_path, "save_strategy": "steps", "save_steps": 4}
    unbroken = hosts.train(hosts.trainer(Column(), train_dataset=rows, args=args))
    assert_same_run(unbroken, hosts.expected("column"), tolerance=1e-3)
    resumed = hosts.train(hosts.trainer(Column(), train_dataset=rows, args=args), tmp_path / "checkpoint-4")
    assert_same_run(resumed, {**unbroken, "start": language.weights(language.model())}, tolerance=1e-5)


def test_a_plain_loops_teacher_goes_to_its_batch():
    batch = language.collate(language.rows(4))
    loss = Teacher(language.teacher()).loss({name: value.to(DEVICE) for name, value in batch.items()})
    assert loss.device.type == DEVICE
    assert loss.item() == pytest.approx(language.teacher()(**batch).loss.item(), 1e-4)
