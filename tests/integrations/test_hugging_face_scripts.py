"""The Trainer and Accelerate scripts with their configs, on one process and on two."""

import json
import os
import shutil

import pytest
import torch
import torch.distributed as dist
from datasets import load_from_disk

from sps_triton.cli import main
from tests import language
from tests.hosts import hosts
from tests.integrations.jobs import INTEGRATIONS, run_script
from tests.launch import on_ranks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    language.teacher().save_pretrained(folder / "teacher")
    language.tokenizer().save_pretrained(folder / "teacher")
    lines = [" ".join(f"word{i}" for i in row["input_ids"]) for row in language.rows(40)]
    (folder / "clean.txt").write_text("\n".join(lines), encoding="utf-8")
    (folder / "saved.txt").write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    for name in ("clean", "saved"):
        run_script(
            "tokenize_text.py",
            "--tokenizer",
            folder / "teacher",
            "--block",
            8,
            folder / f"{name}.txt",
            folder / name,
        )
    assert main(["score", str(folder / "teacher"), str(folder / "clean"), str(folder / "scored")]) == 0
    return folder


def test_a_text_with_a_bom_and_crlf_gives_the_same_blocks(folder):
    assert (
        load_from_disk(folder / "saved")["train"].to_list()
        == load_from_disk(folder / "clean")["train"].to_list()
    )


def trainer(folder, name, *flags):
    common = ["--teacher", folder / "teacher", "--data", folder / "scored", "--output_dir", folder / name]
    sizes = ["--max_steps", 6, "--logging_steps", 1, "--per_device_train_batch_size", 8 // hosts.world()]
    run_script("train_trainer.py", *common, *sizes, "--dataloader_pin_memory", False, *flags)
    if dist.is_initialized():
        dist.barrier()
    history = json.loads((folder / name / "trainer_state.json").read_text())["log_history"]
    return [entry for entry in history if "step_size" in entry]


def accelerate(folder, name, *flags):
    common = ["--teacher", folder / "teacher", "--data", folder / "scored", "--output", folder / name]
    printed = run_script(
        "train_accelerate.py",
        *common,
        "--steps",
        6,
        "--save-every",
        3,
        "--batch-size",
        4 // hosts.world(),
        *flags,
    )
    return [line for line in printed.splitlines() if line.startswith("step")]


def targets(lines):
    return [float(line.split("target")[1].split()[0]) for line in lines]


@pytest.mark.usefixtures("hosts_on_the_cpu")
def test_the_trainer_script_gives_one_run_live_and_from_the_column(folder):
    live = trainer(folder, "live", "--use_cpu")
    stored = trainer(folder, "stored", "--use_cpu", "--column", "teacher_loss")
    assert len(live) == 6
    for name in ("loss", "target", "step_size"):
        assert [entry[name] for entry in stored] == pytest.approx([entry[name] for entry in live], 1e-4)
    assert (folder / "live/model.safetensors").exists()


def test_the_accelerate_script_resumes_exactly(folder, hosts_on_the_cpu, monkeypatch):
    hosts.reset()
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    unbroken = accelerate(folder, "loop")
    shutil.rmtree(folder / "loop/step-6")
    assert accelerate(folder, "loop") == unbroken[3:] != []
    assert accelerate(folder, "loop") == []
    assert targets(accelerate(folder, "column", "--column", "teacher_loss")) == pytest.approx(
        targets(unbroken), 1e-4
    )


def launch_environment(config):
    """The variables that `accelerate launch --config_file` would give a rank."""
    from accelerate.commands import launch

    given = launch.launch_command_parser().parse_args(
        ["--config_file", str(config), "--num_processes", "2", "script"]
    )
    launch._validate_launch_command(given)
    given.main_process_port, given.machine_rank, given.num_machines = 0, 0, 1
    return {
        k: v for k, v in launch.prepare_multi_gpu_env(given).items() if k.startswith(("FSDP_", "ACCELERATE_"))
    }


def on_two_ranks(folder):
    from accelerate import Accelerator

    from tests.hosts.deepspeed.runs import start

    start()
    hosts.pretend_gpus()
    kinds = []
    Accelerator.end_training = lambda accelerator: kinds.append(accelerator.distributed_type.value)
    stored = trainer(folder, "zero3", "--deepspeed", INTEGRATIONS / "trainer/deepspeed.json")
    hosts.reset()
    os.environ.update(launch_environment(INTEGRATIONS / "accelerate/fsdp.yaml"))
    return stored, accelerate(folder, "fsdp"), kinds


def test_the_configs_shard_and_keep_the_targets_of_one_process(folder, hosts_on_the_cpu, monkeypatch):
    pytest.importorskip("deepspeed")
    history, lines, kinds = on_ranks(on_two_ranks, 2, folder)[0]
    assert kinds == ["DEEPSPEED", "FSDP"]
    alone = trainer(folder, "alone", "--use_cpu")
    assert [entry["target"] for entry in history] == pytest.approx([entry["target"] for entry in alone], 1e-4)
    hosts.reset()
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert targets(lines) == pytest.approx(targets(accelerate(folder, "loop alone")), 1e-4)
    assert torch.tensor(targets(lines)).std() > 0.01
