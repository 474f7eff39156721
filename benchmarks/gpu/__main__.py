"""Run stages on the GPU, the most valuable first. It needs no install and no network."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from . import PACK, RESULTS, ROOT, tasks

SECONDS = 480
REHEARSAL = {"SPS_REHEARSAL": "1", "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
HAS_A_GPU = "import sys, torch; sys.exit(not torch.cuda.is_available())"


@dataclass(frozen=True)
class Stage:
    command: list[str]
    """A module that takes `--out`, and its arguments."""
    toy: Sequence[str] = ("--toy",)
    """The further arguments of a rehearsal."""


STAGES = {
    "tests": Stage(["benchmarks.gpu.checks", "tests"]),
    **{name: Stage(["benchmarks.gpu.quality", name]) for name in tasks.STAGES},
    "hosts": Stage(["benchmarks.gpu.checks", "hosts"]),
    "timings": Stage(["benchmarks.speed"], ["--workloads", "specks", "--dtypes", "bfloat16"]),
    "host-timings": Stage(["benchmarks.speed.hosts"], ["--model", "tiny", "--stages", "2"]),
    "muon-timings": Stage(["benchmarks.speed.muon"], []),
    "peers": Stage(["benchmarks.speed", "--peers"], ["--workloads", "specks"]),
}


def environment(site: Path, rehearse: bool) -> dict[str, str]:
    """Install the wheels that were packed for this Python in `site`, which comes before its own packages."""
    if wheels := sorted(PACK.glob("python{}.{}/*.whl".format(*sys.version_info))):
        install = ["install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--target", site]
        subprocess.run([sys.executable, "-m", "pip", *install, *wheels], check=True)
    return {
        **os.environ,
        **(REHEARSAL if rehearse else {}),
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT, site))),
        "PYTHONUNBUFFERED": "1",
        # Or each worker and rank would compile the wheels' source again.
        "PYTHONDONTWRITEBYTECODE": "",
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # We build none of DeepSpeed's operators, so its import need not find a CUDA compiler.
        "DS_IGNORE_CUDA_DETECTION": "1",
    }


def run(command: Sequence[str], env: dict[str, str], seconds: float) -> str:
    """How the command ended. It and its workers are gone afterwards, so the next has the card to itself."""
    process = subprocess.Popen(command, cwd=ROOT, env=env, stdin=subprocess.DEVNULL, process_group=0)
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        # An interrupt comes first, at which a test ends the ranks that it started.
        for stop in (signal.SIGINT, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, stop)
                process.wait(5)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"by default all: {', '.join(STAGES)}")
    parser.add_argument("--out", type=Path, help=f"for the results: by default {RESULTS.relative_to(ROOT)}")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the limit on each stage")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU at toy size; nothing is kept")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}: choose from {', '.join(STAGES)}")
    if not options.rehearse and subprocess.call([sys.executable, "-c", HAS_A_GPU]):
        parser.error(f"{sys.executable} has no torch that sees a GPU. Without one, pass --rehearse.")

    endings = {}
    with tempfile.TemporaryDirectory() as scratch:
        env = environment(Path(scratch, "site"), options.rehearse)
        out = options.out or (Path(scratch, "results") if options.rehearse else RESULTS)
        for name in options.stages or STAGES:
            print(f"== {name}", flush=True)
            stage, start = STAGES[name], time.monotonic()
            arguments = [*stage.command, *(stage.toy if options.rehearse else ()), f"--out={out.resolve()}"]
            ending = run([sys.executable, "-m", *arguments], env, options.seconds)
            endings[name] = ending, time.monotonic() - start
    for name, (ending, seconds) in endings.items():
        print(f"{name} {ending} after {seconds:.0f} s")
    return any(ending != "passed" for ending, _ in endings.values())


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running stage ends too
    sys.exit(main())
