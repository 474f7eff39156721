"""Runs many jobs on real DeepSpeed ranks for the price of one import, by forking the ranks after it."""

import contextlib
import importlib
import io
import os
import signal
import sys
import traceback
import warnings
from functools import cache

import torch
import torch.distributed as dist

import sps_triton
from tests.hosts.deepspeed.runs import import_deepspeed, start
from tests.launch import free_port, on_ranks


def _rank(rank, ranks, port, jobs):
    world = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    os.environ.update({name: str(value) for name, value in {**world, "MASTER_PORT": port}.items()})
    start()
    results = {}
    for name, (function, *arguments) in jobs.items():
        signal.alarm(180)  # a job that fails on some ranks leaves the others waiting
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                results[name] = function(*arguments)
        except Exception:
            results[name] = RuntimeError(f"On rank {rank}: {traceback.format_exc()}")
            print(name, results[name], file=sys.stderr, flush=True)
    torch.save(results, f"round{rank}")
    if dist.is_initialized():
        dist.barrier()
    os._exit(0)


def _rounds(rounds, imports):
    import_deepspeed()
    for module in ("deepspeed.runtime.zero.muon.muon_optimizer", *imports):  # ZeRO imports it late
        importlib.import_module(module)
    warnings.simplefilter("ignore", FutureWarning)
    weight = torch.ones(1)
    weight.grad = torch.ones(1)
    sps_triton.SPSAdam([weight]).step(loss=1.0)  # loads the kernels
    results = {}
    for ranks, jobs in rounds:
        torch.multiprocessing.start_processes(_rank, (ranks, free_port(), jobs), ranks, start_method="fork")
        found = [torch.load(f"round{rank}", weights_only=False) for rank in range(ranks)]
        results.update({name: [each[name] for each in found] for name in jobs})
    return results


def _build_aio():
    builder = import_deepspeed().ops.op_builder.AsyncIOBuilder()
    return bool(builder.is_compatible() and builder.load())


@cache
def build_aio():
    """Whether there is libaio. If so, NVMe and the checkpoint converter both load an operator for it.

    Its first build takes longer than a job may, and is made again for another environment than the ranks'.
    """
    return on_ranks(_build_aio, 1, timeout=1800)[0]


class Results(dict):
    """Each job's result on every rank. Reading one that failed raises its error."""

    def __getitem__(self, name):
        ranks = super().__getitem__(name)
        for result in ranks:
            if isinstance(result, Exception):
                raise result
        return ranks


def launch(*rounds, imports=(), env=None):
    """A round is `(ranks, {name: (function, *arguments)})`, and has processes of its own."""
    return Results(on_ranks(_rounds, 1, rounds, imports, env=env)[0])
