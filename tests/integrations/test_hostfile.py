"""deepspeed.sh on two hosts with real ranks: one is killed, and the job is started again."""

import json
from types import SimpleNamespace

import pytest

from sps_triton import SPSAdam
from sps_triton.cli import main
from tests.integrations import jobs
from tests.integrations.scripts import problem
from tests.launch import ROOT, free_port

CONFIGS = ROOT / "integrations" / "deepspeed"
NAMES = ["zero1", "zero2", "zero3", "zero2-offload", "zero3-offload"]


def for_the_small_problem(name):
    config = json.loads((CONFIGS / f"{name}.json").read_text())
    config["optimizer"]["params"].update(jobs.OPTIONS)
    config["scheduler"]["params"]["total_num_steps"] = problem.STEPS
    return json.dumps(config)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job") / "a run's $folder"
    (folder / "configs").mkdir(parents=True)
    (folder / "hosts").write_text("127.0.0.1 slots=1\nlocalhost slots=1\n")
    for name in NAMES:
        (folder / "configs" / f"{name}.json").write_text(for_the_small_problem(name))
    # The script takes the configs in order, so this is the one that is running when the rank dies.
    (folder / "configs" / "killed.json").write_text(for_the_small_problem("zero2"))
    env = jobs.job_environment(PATH=jobs.stand_ins(folder, ssh=jobs.SSH))

    def command():
        launcher = [jobs.LAUNCHERS / "deepspeed.sh", "--hostfile", "hosts", "--port", free_port()]
        return [*launcher, jobs.SCRIPTS / "with_deepspeed.py", *jobs.AWKWARD]

    [status], log = jobs.run_together([command()], folder, env | {"DIE_AT": "rank 1 step 7"})
    jobs.succeed([command()], folder, env)
    return SimpleNamespace(killed_status=status, killed_log=log, ranks=jobs.reports(folder))


def test_a_killed_rank_ends_the_job_with_an_error(job):
    assert job.killed_status != 0
    assert "so the others are stopped" in job.killed_log


def test_the_restart_reaches_the_unbroken_runs_weights_bit_for_bit(job):
    for rank in job.ranks:
        assert (rank["killed"]["first_step"], rank["zero2"]["first_step"]) == (5, 0)
        assert rank["killed"]["weights"] == rank["zero2"]["weights"]


def test_arguments_arrive_unchanged_after_deepspeeds_own(job):
    for rank in job.ranks:
        assert rank["environment"]["WORLD_SIZE"] == "2"
        assert rank["arguments"] == ["--local_rank=0", *jobs.AWKWARD]


@pytest.mark.parametrize("name", NAMES)
def test_a_ready_config_passes_the_check_and_matches_one_process(job, name):
    assert main(["check", str(CONFIGS / f"{name}.json")]) == 0
    for rank in job.ranks:
        jobs.assert_matches_one_process(
            rank[name]["weights"], SPSAdam, rank[name]["rates"], weight_decay=0.01
        )
