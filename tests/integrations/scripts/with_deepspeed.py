"""Trains with each config in ./configs, resuming from its checkpoint if it has one."""

import gc
import os
import signal
from pathlib import Path

import deepspeed
import problem
import torch.distributed as dist


def train(config):
    network = problem.Network()
    engine = deepspeed.initialize(model=network, model_parameters=network.parameters(), config=str(config))[0]
    checkpoints = Path("checkpoints", config.stem)
    if checkpoints.exists():
        engine.load_checkpoint(checkpoints)
    first, rates = engine.global_steps, []
    for step in range(first, problem.STEPS):
        if os.environ.get("DIE_AT") == f"rank {dist.get_rank()} step {step}":
            os.kill(os.getpid(), signal.SIGKILL)
        engine.backward(engine(**problem.batch(step, dist.get_rank(), dist.get_world_size()))["loss"])
        rates.append(engine.basic_optimizer.param_groups[0]["lr"])
        engine.step()
        if step == 4 and "DIE_AT" in os.environ:
            engine.save_checkpoint(checkpoints)
    with deepspeed.zero.GatheredParameters(list(network.parameters())):
        return {"weights": problem.weights(network), "first_step": first, "rates": rates}


deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a build of two minutes
deepspeed.init_distributed("gloo")
gc.freeze()  # DeepSpeed's memory reports each collect garbage
problem.report(**{config.stem: train(config) for config in sorted(Path("configs").glob("*.json"))})
dist.destroy_process_group()
