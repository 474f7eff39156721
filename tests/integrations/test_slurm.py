"""slurm.sbatch under a real Slurm of two nodes, with its own key, ports and folders, on loopback."""

import contextlib
import ipaddress
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from sps_triton import SPSAdam
from tests.integrations import jobs
from tests.launch import free_port

PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
PROGRAMS = {name: shutil.which(name, path=PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch")}
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=all Nodes=n[1-2] Default=YES State=UP
"""


class Cluster:
    def __init__(self, home):
        self.home = home
        self.env = jobs.job_environment(SLURM_CONF=str(home / "slurm.conf"))

    def __call__(self, *command, cwd=None):
        done = subprocess.run(list(map(str, command)), env=self.env, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, folder, *words):
        options = ["--parsable", "--nodes=2", "--time=60", "--output=log"]
        return self("sbatch", *options, jobs.LAUNCHERS / "slurm.sbatch", *words, cwd=folder)

    def field(self, job, name):
        return self("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}")

    def has_ended(self, job):
        return self.field(job, "State") in ("COMPLETED", "FAILED", "TIMEOUT", "CANCELLED", "NODE_FAIL")

    def is_quiet(self):
        """Each step has a daemon that outlives slurmd, and a socket for as long as it runs."""
        return not self("squeue", "--noheader") and not any(p.is_socket() for p in self.home.glob("n?/*"))


@pytest.fixture(scope="module")
def slurm():
    if missing := [name for name, path in PROGRAMS.items() if path is None]:
        pytest.skip(f"needs {', '.join(missing)} (Debian: slurmctld, slurmd and slurm-client)")
    host = socket.gethostname().split(".")[0]
    if not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback:
        pytest.skip("Slurm listens on the address of this machine's name, which is not on loopback")
    # A socket's path has to be short, and munged wants to be reachable by all.
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as daemons:
        home = Path(name)
        home.chmod(0o755)
        cluster = Cluster(home)
        user, ports = pwd.getpwuid(os.getuid()).pw_name, [free_port() for _ in range(3)]
        (home / "slurm.conf").write_text(CONFIG.format(host=host, home=home, user=user, ports=ports))
        (home / "key").touch(0o600)
        (home / "key").write_bytes(os.urandom(128))

        def start(program, *arguments):
            daemons.enter_context(jobs.started([PROGRAMS[program], *arguments], home, "log", cluster.env))

        files = {"socket": "munge.socket", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        start("munged", "--foreground", *(f"--{option}={home / file}" for option, file in files.items()))
        jobs.eventually((home / "munge.socket").exists, (home / "log").read_text, 30)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "n1")
        start("slurmd", "-D", "-N", "n2")
        idle = ["sinfo", "--noheader", "--format=%D %t"]
        jobs.eventually(lambda: cluster(*idle) == "2 idle", (home / "log").read_text, 60)
        try:
            yield cluster
        finally:
            cluster("scancel", "--partition=all")
            jobs.eventually(cluster.is_quiet, (home / "log").read_text, 90)


def test_an_unedited_trainer_script_saves_at_the_time_limit_and_resumes_when_requeued(slurm, tmp_path):
    folder = tmp_path / "a run's $folder"
    # Another run's checkpoint, which must not be resumed.
    (folder / "output" / "checkpoint-99").mkdir(parents=True)
    log = (folder / "log").read_text
    words = [*jobs.USE_SPSADAM, jobs.SCRIPTS / "with_trainer.py", *jobs.AWKWARD]
    job = slurm.submit(folder, jobs.LAUNCHERS / "torchrun.sh", "--port", free_port(), *words)

    jobs.eventually(lambda: (folder / "paused").exists() or slurm.has_ended(job), log)
    assert not slurm.has_ended(job), log()
    # Slurm looks at time limits twice a minute, so the test sends the signal that it would.
    slurm("scancel", "--batch", "--signal=USR1", job)
    jobs.eventually(lambda: slurm.field(job, "RestartCnt") == "1" or slurm.has_ended(job), log)
    assert not list(folder.glob("rank*.json")), "the script went on after train()"
    jobs.eventually(lambda: slurm.has_ended(job), log)

    assert (slurm.field(job, "State"), slurm.field(job, "RestartCnt")) == ("COMPLETED", "1"), log()
    assert not list(folder.glob(".sps-triton-job-*"))
    for node, rank in enumerate(jobs.reports(folder)):
        assert rank["environment"]["SLURMD_NODENAME"] == f"n{node + 1}"
        assert rank["environment"]["WORLD_SIZE"] == "2"
        assert rank["arguments"] == jobs.AWKWARD
        assert rank["steps"][0] > 3
        jobs.assert_matches_one_process(rank["weights"], SPSAdam)


def test_a_node_that_fails_ends_the_job_and_it_is_not_requeued(slurm, tmp_path):
    (tmp_path / "launcher").write_text("((SLURM_NODEID == 1)) && exit 3; exec sleep 1000")
    job = slurm.submit(tmp_path, "launcher")
    jobs.eventually(lambda: slurm.has_ended(job), (tmp_path / "log").read_text)
    assert (slurm.field(job, "State"), slurm.field(job, "RestartCnt")) == ("FAILED", "0")


def test_what_scripts_save_in_a_jobs_folder_is_never_deleted(slurm, tmp_path):
    (tmp_path / "launcher").write_text('echo "$1" > "$SPS_JOB_FOLDER/weights"')
    first = slurm.submit(tmp_path, "launcher", "first")
    jobs.eventually(lambda: slurm.has_ended(first), (tmp_path / "log").read_text)
    # As if an older job had had the next one's id.
    (tmp_path / f".sps-triton-job-{first}").rename(tmp_path / f".sps-triton-job-{int(first) + 1}")
    second = slurm.submit(tmp_path, "launcher", "second")
    jobs.eventually(lambda: slurm.has_ended(second), (tmp_path / "log").read_text)
    assert slurm.field(second, "State") == "COMPLETED"
    saved = sorted(tmp_path.glob(f".sps-triton-job-{second}*/weights"))
    assert [path.read_text() for path in saved] == ["second\n", "first\n"]
