"""The shell's part of the launchers, with a stand-in for Python that only reports what it was given."""

import base64
import json
import os
import subprocess

import psutil
import pytest

from tests.integrations import jobs
from tests.launch import ROOT

# Each node leaves its arguments and environment, then does what its line of ./plan says.
PYTHON = r"""#!/usr/bin/env bash
[[ $1 == -c ]] && echo 4 && exit
[[ $* =~ (node.rank|machine_rank)\ ([0-9]+) ]] && node=${BASH_REMATCH[2]}
printf '%s\0' "$@" > "arguments$node"
env -0 > "environment$node"
[[ ! -f plan$node ]] || source "plan$node"
"""
SCONTROL = """#!/bin/sh
if [ "$2" = hostnames ]; then printf 'gpu7\\ngpu8\\n'; exit; fi
echo "NodeName=$4 NodeAddr=$4-ib NodeHostName=$4"
"""
IN_A_STEP = {"SLURM_JOB_ID": "1234567", "SLURM_JOB_NUM_NODES": "2", "SLURM_STEP_NODELIST": "gpu[7-8]"}
IN_A_STEP |= {"SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NODEID": "1"}
HOSTS = "localhost slots=2\n127.0.0.1 slots=1\n"


class Node:
    def __init__(self, folder):
        self.folder = folder
        path = jobs.stand_ins(folder, python3=PYTHON, scontrol=SCONTROL, ssh=jobs.SSH)
        self.env = jobs.job_environment(PATH=path, PYTHON="python3", SLURM_TMPDIR=str(folder))
        (folder / "train.py").touch()

    def run(self, launcher, *words, **env):
        [code], log = jobs.run_together([[jobs.LAUNCHERS / launcher, *words]], self.folder, self.env | env)
        return code, log

    def read(self, name):
        return (self.folder / name).read_text().split("\0")[:-1]

    def options(self, node):
        words = self.read(f"arguments{node}")
        return dict(zip(words, [*words[1:], None], strict=True))

    def environment(self, node):
        return dict(entry.split("=", 1) for entry in self.read(f"environment{node}"))

    def world(self, node):
        return list(json.loads(base64.urlsafe_b64decode(self.options(node)["--world_info"])).values())


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def test_shellcheck_passes():
    scripts = [*jobs.LAUNCHERS.iterdir(), ROOT / ".ci" / "run"]
    done = subprocess.run(["shellcheck", "-x", *scripts], env=jobs.job_environment(), capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


def test_the_manuals_commands_start(node):
    (node.folder / "integrations").symlink_to(ROOT / "integrations")
    (node.folder / "hosts").write_text(HOSTS)
    page = (ROOT / "docs" / "launchers.md").read_text().splitlines()
    commands = [line.split() for line in page if line.startswith("integrations/launchers/")]
    assert len(commands) == 3
    for command in commands:
        jobs.succeed([command], node.folder, node.env)


@pytest.mark.parametrize(
    ("launcher", "expected"),
    [
        (
            "torchrun.sh",
            "--nnodes 2 --node-rank 1 --nproc-per-node 4 --master-addr gpu7-ib --master-port 24567",
        ),
        ("accelerate.sh", "--num_processes 8 --main_process_ip gpu7-ib --main_process_port 24567"),
        ("deepspeed.sh", "--node_rank 1 --master_addr gpu7-ib --master_port 24567"),
    ],
)
def test_the_shape_comes_from_slurm(node, launcher, expected):
    assert node.run(launcher, "train.py", **IN_A_STEP)[0] == 0
    assert expected in " ".join(node.read("arguments1"))


def test_options_win_over_the_environment_and_that_over_slurm(node):
    env = {**IN_A_STEP, "MASTER_ADDR": "head", "MASTER_PORT": "1111"}
    assert node.run("torchrun.sh", "--port=2222", "--processes", 1, "train.py", **env)[0] == 0
    assert "--nproc-per-node 1 --master-addr head --master-port 2222" in " ".join(node.read("arguments1"))


def test_with_no_options_it_uses_this_nodes_gpus(node):
    assert node.run("torchrun.sh", "train.py")[0] == 0
    expected = "--nnodes 1 --node-rank 0 --nproc-per-node 4 --master-addr 127.0.0.1 --master-port 29500"
    assert expected in " ".join(node.read("arguments0"))


def test_the_users_own_settings_stay(node):
    own = {"TRITON_CACHE_DIR": "/local/t", "HF_HUB_OFFLINE": "0"}
    assert node.run("torchrun.sh", "train.py", **own)[0] == 0
    cache = node.folder / f"sps-triton-{os.getuid()}"
    assert node.environment(0).items() >= {**own, "NUMBA_CACHE_DIR": str(cache / "numba")}.items()
    assert cache.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("launcher", ["torchrun.sh", "accelerate.sh", "deepspeed.sh"])
@pytest.mark.parametrize(("cores", "own", "threads"), [("64", "", "16"), ("2", "", "1"), ("64", "3", "3")])
def test_the_ranks_share_the_nodes_cores(node, launcher, cores, own, threads):
    assert node.run(launcher, "train.py", SLURM_CPUS_PER_TASK=cores, OMP_NUM_THREADS=own)[0] == 0
    assert node.environment(0)["OMP_NUM_THREADS"] == threads


# The step signals the batch script at once, as Slurm does in a short job, and ends when it is asked to save.
SRUN = """#!/bin/sh
kill -USR1 $PPID
until [ -e "$SPS_JOB_FOLDER/time-is-up" ]; do /bin/sleep 0.05; done
"""


@pytest.mark.parametrize(
    ("end", "wait"), [("1300", 150), ("1600", 300), ("90000", 0), ("1000", 0), ("NONE", 0), ("; exit 1", 0)]
)
def test_a_short_job_trains_for_half_its_time_and_any_other_saves_at_the_signal(tmp_path, end, wait):
    programs = {"date": "echo 1000", "squeue": f"echo {end}", "sleep": "echo $1 > slept"}
    path = jobs.stand_ins(
        tmp_path, srun=SRUN, **{name: f"#!/bin/sh\n{text}" for name, text in programs.items()}
    )
    env = jobs.job_environment(PATH=path, SLURM_JOB_ID="1", SLURM_JOB_NUM_NODES="1")
    (slept := tmp_path / "slept").write_text("0")
    jobs.succeed([[jobs.LAUNCHERS / "slurm.sbatch", jobs.LAUNCHERS / "torchrun.sh"]], tmp_path, env)
    assert wait - 10 <= int(slept.read_text()) <= wait  # less the seconds that the script has run


def test_a_cache_that_is_a_link_is_refused(node):
    (node.folder / f"sps-triton-{os.getuid()}").symlink_to(node.folder)
    code, log = node.run("torchrun.sh", "train.py")
    assert code == 2 and "is not a folder of yours" in log


def test_deepspeed_keeps_to_the_gpus_that_it_was_given(node):
    env = {**IN_A_STEP, "CUDA_VISIBLE_DEVICES": "5,GPU-7f,6"}
    assert node.run("deepspeed.sh", "--processes", 2, "train.py", **env)[0] == 0
    assert node.world(1) == [[0, 1], ["5", "GPU-7f"]]


@pytest.mark.parametrize(
    "text",
    [
        HOSTS,
        "\ufeff" + HOSTS.replace("\n", "\r\n"),
        "# é\n\n localhost\tslots=2 # head\n127.0.0.1  slots=1",
        "localhost slots=2 # head\r127.0.0.1 slots=1\r",
    ],
    ids=["clean", "windows", "comments", "carriage returns"],
)
def test_a_hostfile_starts_every_host_with_this_environment(node, text):
    (node.folder / "hosts").write_bytes(text.encode())
    (node.folder / ".deepspeed_env").write_bytes(b"NCCL_IB_HCA=mlx5 0\r\nMORE=$NOTE!")
    env = {"NOTE": "a '$b'", "SSH_AUTH_SOCK": "mine", "CUDA_VISIBLE_DEVICES": "7"}
    code, log = node.run("deepspeed.sh", "--hostfile", "hosts", "train.py", **env)
    assert code == 0, log
    for rank in range(2):
        assert node.world(rank) == [[0, 1], [0]]
        assert node.options(rank)["--master_addr"] == "localhost"
        there = node.environment(rank)
        assert (there["NOTE"], there["NCCL_IB_HCA"], there["MORE"]) == ("a '$b'", "mlx5 0", "a '$b'!")
        assert "SSH_AUTH_SOCK" not in there


def test_a_value_in_deepspeed_env_stays_text_but_for_its_variables(node):
    lines = {
        'A="two words"': "two words",
        'B=it"s `touch ran` $(touch ran) \\ 5$': 'it"s `touch ran` $(touch ran) \\ 5$',
        "export C = ${NOTE}é:$NOTE ": "a bé:a b",
        "D='$NOTE'": "$NOTE",
        "E=": "",
    }
    (node.folder / "hosts").write_text(HOSTS)
    (node.folder / ".deepspeed_env").write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    code, log = node.run("deepspeed.sh", "--hostfile", "hosts", "train.py", NOTE="a b")
    assert code == 0, log
    assert [node.environment(1)[name] for name in "ABCDE"] == list(lines.values())


WAITS = "sleep 1000 & echo $! > draft; mv draft sleeper; wait"


def has_ended(pid_file):
    try:
        return psutil.Process(int(pid_file.read_text())).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_host_that_fails_ends_the_others(node):
    (node.folder / "hosts").write_text(HOSTS)
    (node.folder / "plan0").write_text(WAITS)
    (node.folder / "plan1").write_text("until [[ -f sleeper ]]; do sleep 0.05; done; exit 5")
    code, log = node.run("deepspeed.sh", "--hostfile", "hosts", "train.py")
    assert code == 5 and "127.0.0.1 ended with status 5" in log
    jobs.eventually(lambda: has_ended(node.folder / "sleeper"), seconds=30)


def test_the_ranks_do_not_outlive_a_killed_launcher(node):
    (node.folder / "hosts").write_text(HOSTS)
    (node.folder / "plan1").write_text(WAITS)
    command = [jobs.LAUNCHERS / "deepspeed.sh", "--hostfile", "hosts", "train.py"]
    with jobs.started(command, node.folder, "log", node.env) as launcher:
        jobs.eventually((node.folder / "sleeper").exists, seconds=30)
        launcher.kill()
        jobs.eventually(lambda: has_ended(node.folder / "sleeper"), seconds=30)


@pytest.mark.parametrize(
    ("command", "env", "cause"),
    [
        ("torchrun.sh", {}, "name the script"),
        ("torchrun.sh --nodes", {}, "--nodes needs a value"),
        ("torchrun.sh missing.py", {}, "no script 'missing.py'"),
        ("torchrun.sh --nnodes 2 train.py", {}, "no option --nnodes"),
        ("torchrun.sh --hostfile hosts train.py", {}, "no option --hostfile"),
        ("torchrun.sh --nodes 2 train.py", {}, "needs --node-rank and --address"),
        ("torchrun.sh --nodes 2 --node-rank 2 --address localhost train.py", {}, "from 0 to 1"),
        ("torchrun.sh --processes auto train.py", {}, "--processes is 'auto'"),
        ("torchrun.sh --port 70000 train.py", {}, "from 1 to 65535"),
        ("torchrun.sh train.py", {"PYTHON": "false"}, "cannot import torch"),
        ("torchrun.sh train.py", {**IN_A_STEP, "SLURM_STEP_NUM_TASKS": "8"}, "--ntasks-per-node=1"),
        ("torchrun.sh train.py", {"SLURM_JOB_ID": "1", "SLURM_JOB_NUM_NODES": "4"}, "start it with srun"),
        ("accelerate.sh --config-file alone.yaml train.py", {}, "would not join 4 ranks"),
        ("accelerate.sh --config_file missing.yaml train.py", {}, "no config file"),
        ("deepspeed.sh --hostfile missing train.py", {}, "no hostfile"),
        ("deepspeed.sh --hostfile train.py train.py", {}, "names no host"),
        ("deepspeed.sh --hostfile alone.yaml train.py", {}, "line 2 of alone.yaml"),
        ("deepspeed.sh --hostfile twice train.py", {}, "names localhost twice"),
        ("deepspeed.sh --hostfile hosts --processes 1 train.py", {}, "drop --nodes and --processes"),
        ("deepspeed.sh train.py", {"CUDA_VISIBLE_DEVICES": "2,3"}, "need more GPUs"),
        ("slurm.sbatch train.py", {}, "usage: sbatch"),
    ],
)
def test_a_bad_command_line_starts_nothing(node, command, env, cause):
    (node.folder / "alone.yaml").write_text("# distributed_type: FSDP\ndistributed_type: 'NO'\n")
    (node.folder / "hosts").write_text(HOSTS)
    (node.folder / "twice").write_text(HOSTS + HOSTS)
    code, log = node.run(*command.split(), **env)
    assert code == 2 and cause in log
    assert not list(node.folder.glob("arguments*"))
