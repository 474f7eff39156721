"""Checkpoints in each format that has been released, which must go on opening.

Before a change of format, add the present one's with `python -m tests.hosts.deepspeed.fixtures`.
Never write an earlier format's again.
"""

import shutil
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import sps_triton
from sps_triton.engine.formats import FORMAT
from tests.hosts.deepspeed.rounds import launch
from tests.hosts.deepspeed.runs import Case, engine_for, train, weights_of

FOLDER = Path(__file__).parent / "saved"
STAGES = (2, 3)
STEPS = 3


def contents(engine):
    """All that the optimizer holds, gathered."""
    from deepspeed.utils import safe_get_full_optimizer_state

    tensors = weights_of(engine)
    for name, parameter in engine.module.named_parameters():
        for key in engine.basic_optimizer.STATE_KEYS:
            tensors[f"{name} {key}"] = safe_get_full_optimizer_state(parameter, key).clone()
    return {"weights": tensors, "stats": sps_triton.stats(engine)}


def save(stage, folder):
    engine = train(engine_for(Case(stage)), Case(stage), range(STEPS))
    engine.save_checkpoint(folder, f"zero{stage}")
    expected = contents(engine)
    if dist.get_rank() == 0:
        torch.save(expected, Path(folder, f"zero{stage}.pt"))


def main():
    with tempfile.TemporaryDirectory() as folder:
        results = launch((2, {stage: (save, stage, folder) for stage in STAGES}))
        for stage in STAGES:
            results[stage]  # raises what the job did
        shutil.copytree(folder, FOLDER / f"format{FORMAT}", ignore=shutil.ignore_patterns("*.py", "latest"))


if __name__ == "__main__":
    # The ranks find a job by its module's name, which must not be __main__.
    from tests.hosts.deepspeed import fixtures

    fixtures.main()
