"""Runs a function of a test module on several ranks, in real processes on loopback.

A launch costs seconds, so a module-scoped fixture runs many cases in one, and the tests read the results.
"""

import contextlib
import importlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(**extra):
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "TRITON_INTERPRET": "0",
        **extra,
    }


def on_ranks(function, ranks, *arguments, env=None, timeout=600):
    """What `function(*arguments)` returns on each rank. It sets up its own process group, from env://."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        module = Path(function.__code__.co_filename).relative_to(ROOT).with_suffix("")
        torch.save((".".join(module.parts), function.__name__, arguments), folder / "call")
        world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), **(env or {})}
        world.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        with (folder / "log").open("w") as log:
            processes = [
                subprocess.Popen(
                    [sys.executable, "-m", "tests.launch", name],
                    env=environment(RANK=str(rank), LOCAL_RANK=str(rank), **world),
                    cwd=name,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                for rank in range(ranks)
            ]
        codes = _wait(processes, timeout)
        assert codes == [0] * ranks, f"exit codes {codes}\n{(folder / 'log').read_text()[-8000:]}"
        return [torch.load(folder / f"result{rank}", weights_only=False) for rank in range(ranks)]


def _wait(processes, timeout):
    deadline = time.monotonic() + timeout
    try:
        while True:
            codes = [process.poll() for process in processes]
            if any(codes) or None not in codes or time.monotonic() > deadline:
                return codes
            time.sleep(0.05)
    finally:
        for process in processes:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def _rank(folder):
    module, function, arguments = torch.load(folder / "call", weights_only=False)
    result = getattr(importlib.import_module(module), function)(*arguments)
    torch.save(result, folder / f"result{os.environ['RANK']}")
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    sys.stdout.flush()
    os._exit(0)  # gloo's threads can abort an interpreter that is shutting down


if __name__ == "__main__":
    _rank(Path(sys.argv[1]))
