"""Runs the tiny problem of `tests.language` under the Trainer and under Accelerate, on any ranks."""

import faulthandler
import gc
import os
import re
import tempfile
import traceback
from contextlib import nullcontext
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from sps_triton import Column, SPSAdam, Teacher, score, stats
from sps_triton.optim import find_optimizer
from tests import language

TARGETS = ("zero", "teacher", "column")


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


def reset():
    """Accelerate keeps one configuration for each process."""
    from accelerate.state import AcceleratorState, GradientState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    gc.freeze()  # each train() collects garbage, which takes longer than these runs do
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()
    for name in [name for name in os.environ if name.startswith(("ACCELERATE_", "FSDP_"))]:
        del os.environ[name]


def let_fsdp_save_on_a_cpu():
    """FSDP1 counts on a move to the CPU making a copy. Here it would free or reuse what it saves."""
    from torch.distributed.fsdp import _flat_param, _optim_utils

    _flat_param.FlatParamHandle.to_cpu = lambda _: nullcontext()
    unflatten = _optim_utils._unflatten_orig_param_states
    _optim_utils._unflatten_orig_param_states = lambda *given: unflatten(*given[:5], cpu_offload=False)


def pretend_gpus():
    """Accelerate shards only on accelerators, and on CPUs would silently run DDP. Call it in a rank."""
    from accelerate import DistributedType, PartialState
    from transformers import training_args

    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=timedelta(seconds=90))  # a case may fail on one rank
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = lambda state: setattr(state, "device", state.device or torch.device("cpu"))
    PartialState.wait_for_everyone = lambda _: dist.barrier()
    training_args.is_torch_bf16_gpu_available = lambda: True
    let_fsdp_save_on_a_cpu()
    ddp = torch.nn.parallel.DistributedDataParallel.__init__
    torch.nn.parallel.DistributedDataParallel.__init__ = (
        lambda self, module, device_ids=None, output_device=None, **options: ddp(self, module, **options)
    )


def each(cases):
    """The result of each named function, or its traceback. ONLY_CASES picks some, by a regular expression."""
    faulthandler.enable()
    results = {}
    only = os.environ.get("ONLY_CASES", "")
    for name, case in cases.items():
        try:
            results[name] = case() if re.search(only, str(name)) else "left out by ONLY_CASES"
        except (Exception, CheckpointException):
            results[name] = traceback.format_exc()
    return results


def result(ranks, name):
    """A case's result on the first rank, once all ranks agree on the weights."""
    for results in ranks:
        assert not isinstance(results[name], str), results[name]
        language.assert_identical(results[name], ranks[0][name])
    return ranks[0][name]


def data_and_target(target, kind="llama"):
    if target == "column":
        from datasets import Dataset

        return score(Dataset.from_list(language.rows()), language.teacher(kind)), Column("teacher_loss")
    if target == "teacher":
        target = Teacher(language.teacher(kind))
    return language.rows(), 0.0 if target == "zero" else target


def saved_and_resumed(folder, make):
    """The run of a Trainer that resumes in mid-epoch, and the unbroken one. `make` takes arguments."""
    args = {"output_dir": str(folder), "save_strategy": "steps", "save_steps": 4, "weight_decay": 0.1}
    unbroken = train(make(args))
    dist.barrier()
    return {**train(make({**args, "save_strategy": "no"}), f"{folder}/checkpoint-4"), "unbroken": unbroken}


def decay_groups(network, decay):
    return [
        {"params": [p for p in network.parameters() if p.ndim > 1], "weight_decay": decay},
        {"params": [p for p in network.parameters() if p.ndim == 1]},
    ]


def expected_with_decay(target):
    network = language.model()
    taught = None if target == "zero" else language.teacher()
    return language.plain_loop(network, taught, groups=decay_groups(network, 0.1))


def expected(target, kind="llama", **options):
    return language.plain_loop(
        language.model(kind), None if target == "zero" else language.teacher(kind), **options
    )


def arguments(kind=None, *, data_ranks=None, **changes):
    """The host's defaults, but for the batch's size and order, and for quiet."""
    import transformers

    reset()
    ranks = data_ranks or world()
    size = 1 if ranks == 4 else 2
    return (kind or transformers.TrainingArguments)(
        **{
            "output_dir": tempfile.gettempdir(),
            "per_device_train_batch_size": size,
            "gradient_accumulation_steps": language.GLOBAL_BATCH // size // ranks,
            "num_train_epochs": language.EPOCHS,
            "train_sampling_strategy": "sequential",
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
            "dataloader_pin_memory": False,
            "report_to": [],
            **changes,
        }
    )


def trainer(
    target="zero", *, kind="llama", network=None, make=None, rule=SPSAdam, options=None, args=None, **given
):
    import transformers

    data, target = data_and_target(target, kind)
    network = network or language.model(kind)
    args = args if hasattr(args, "output_dir") else arguments(**(args or {}))
    if "optimizers" not in given and "optimizer_cls_and_kwargs" not in given:
        optimizer = rule(network.parameters(), target=target, **language.options_of(rule), **(options or {}))
        given["optimizers"] = optimizer, None
    given = {"train_dataset": data, "data_collator": language.collate, **given}
    made = (make or transformers.Trainer)(model=network, args=args, **given)
    made.remove_callback(transformers.PrinterCallback)
    return made


def train(made, resume=None):
    given = made.optimizer
    made.train(resume_from_checkpoint=resume)
    assert given is None or find_optimizer(made) is given
    assert stats(made)["step"] == made.state.global_step
    history = [entry for entry in made.state.log_history if "step_size" in entry]
    return outcome(made.model_wrapped, find_optimizer(made), history)


def accelerate_loop(accelerator, target, *, network=None, optimizer=None, save_in=None, resume=None):
    """The loop of Accelerate's tutorials, with its clipping left in."""
    data, target = data_and_target(target)
    network = network or language.model()
    optimizer = optimizer or SPSAdam(network.parameters(), target=target, **language.OPTIONS)
    loader = torch.utils.data.DataLoader(data, batch_size=2, collate_fn=language.collate)
    network, optimizer, loader = accelerator.prepare(network, optimizer, loader)
    history = []
    if resume:
        accelerator.load_state(resume)
    for epoch in range(bool(resume), language.EPOCHS):
        for batch in loader:
            with accelerator.accumulate(network):
                accelerator.backward(network(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(network.parameters(), 0.01)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                history.append(stats(optimizer))
        if save_in and epoch == 0:
            accelerator.save_state(save_in)
    return outcome(network, find_optimizer(optimizer), history)


def expected_of_accelerate(target):
    """Accelerate divides a short last window by the full count too."""

    def loss(network, examples):
        return language.mean_of_means(2)(network, examples) * len(examples) / language.GLOBAL_BATCH

    return expected(target, loss=loss, schedule=lambda _: 1.0)


def elements(parameters):
    """How many of them are on this rank."""
    return sum(getattr(p, "ds_tensor", getattr(p, "_local_tensor", p)).numel() for p in parameters)


@cache
def _size():
    return language.model().num_parameters()


def outcome(network, optimizer, history, unsharded=None):
    """The whole weights, and the shares of the model, the optimizer and the teacher on this rank."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    size, target = _size() if unsharded is None else elements(unsharded.parameters()), optimizer.target
    run = {
        "history": history,
        "wrapper": type(network).__name__,
        "held": elements(network.parameters()) / size,
        "stepped": elements(p for group in optimizer.param_groups for p in group["params"]) / size,
        "teacher_held": elements(target.model.parameters()) / size if isinstance(target, Teacher) else None,
    }
    gathered = nullcontext()
    if isinstance(network, FullyShardedDataParallel):
        gathered = FullyShardedDataParallel.summon_full_params(network, writeback=False)
    elif any(hasattr(p, "ds_id") for p in network.parameters()):
        import deepspeed

        gathered = deepspeed.zero.GatheredParameters(list(network.parameters()))
    with gathered:
        return {**run, "weights": language.weights(network)}
