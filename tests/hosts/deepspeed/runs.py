"""One small problem, trained under a real DeepSpeed engine and in one plain process."""

import copy
import datetime
import gc
import logging
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn

import sps_triton
from sps_triton.hosts.deepspeed.config import optimizer_options

ROWS, FEATURES, CLASSES = 24, 7, 5
HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
COMPACT = {"state_dtype": "bfloat16"}
PACKED = {"state_dtype": "int8"}
GROWING = {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 2}}
OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}


def network():
    """Its sizes are odd, so that ZeRO pads, and its gradient's norm is above DeepSpeed's default clip."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(FEATURES, 13), nn.Tanh(), nn.LayerNorm(13), nn.Linear(13, CLASSES))


def batch(step):
    generator = torch.Generator().manual_seed(step)
    inputs = torch.randn(ROWS, FEATURES, generator=generator)
    return inputs, (inputs[:, :CLASSES] + 0.3 * torch.randn(ROWS, CLASSES, generator=generator)).argmax(1)


def micro_batches(step, accumulation, rank=0, ranks=1):
    parts = zip(*(tensor.chunk(ranks * accumulation) for tensor in batch(step)), strict=True)
    return list(parts)[rank * accumulation : (rank + 1) * accumulation]


def criterion(logits, labels):
    return 2 * nn.functional.cross_entropy(logits.float(), labels)


def two_groups(model):
    matrices = [p for name, p in model.named_parameters() if not name.endswith("bias")]
    biases = [p for name, p in model.named_parameters() if name.endswith("bias")]
    return [{"params": matrices, "weight_decay": 0.1}, {"params": biases, "lr": 0.5}]


@dataclass
class Case:
    stage: int = 2
    rule: str = "SPSAdam"
    precision: str = "fp32"
    accumulation: int = 2
    steps: int = 6
    autocast: str | None = None
    zero: dict = field(default_factory=dict)
    params: dict = field(default_factory=dict)
    extra: dict = field(default_factory=dict)

    def options(self):
        # The fp32 cases run at the cap for fresh weights, and the others at a fine-tune's Polyak step.
        return {"warmup_steps": 3, **({"fresh": False} if self.precision in HALF else {}), **self.params}

    def config(self):
        zero = {"stage": self.stage, "reduce_bucket_size": 1000, **self.zero}
        if self.stage == 3:
            zero = {"sub_group_size": 40, "stage3_param_persistence_threshold": 10, **zero}
        return copy.deepcopy(
            {
                "train_micro_batch_size_per_gpu": 1,
                "gradient_accumulation_steps": self.accumulation,
                "optimizer": {"type": self.rule, "params": self.options()},
                "zero_optimization": zero,
                **({self.precision: {"enabled": True}} if self.precision in HALF else {}),
                **({"torch_autocast": {"enabled": True, "dtype": self.autocast}} if self.autocast else {}),
                **self.extra,
            }
        )

    def optimizer(self, groups, **options):
        return getattr(sps_triton, self.rule)(groups, **optimizer_options(self.options()), **options)


# One case for each way in which DeepSpeed keeps gradients.
WRAPPERS = {
    "plain": Case(0),
    "unfused": Case(0, precision="bf16"),
    "zero1": Case(1),
    "zero2": Case(2, precision="bf16"),
    "zero2-fp32-sums": Case(2, precision="bf16", extra=FP32_SUMS),
    "zero3": Case(3, precision="bf16"),
    "bf16-optimizer": Case(1, precision="bf16", extra=FP32_SUMS),
    "zero2-offload": Case(2, zero=OFFLOAD),
    "zero3-offload": Case(3, zero=OFFLOAD),
}


def import_deepspeed():
    """With what it needs to run every mode on a CPU."""
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a build of two minutes
    get_accelerator().is_fp16_supported = lambda: True
    deepspeed.utils.logger.setLevel(logging.ERROR)
    return deepspeed


def start():
    """Join the other ranks."""
    deepspeed = import_deepspeed()
    if not dist.is_initialized():
        deepspeed.init_distributed("gloo", timeout=datetime.timedelta(seconds=300))
        gc.freeze()  # DeepSpeed collects garbage for each memory report
    return deepspeed


def engine_for(case, model=None, groups=two_groups, **arguments):
    import deepspeed

    model = network() if model is None else model
    arguments.setdefault("config", case.config())
    if "optimizer" not in arguments or not isinstance(arguments["optimizer"], torch.optim.Optimizer):
        arguments["model_parameters"] = groups(model)
    return deepspeed.initialize(model=model, **arguments)[0]


def my_batches(engine, case, step):
    ranks = engine.data_parallel_group
    parts = micro_batches(step, case.accumulation, dist.get_rank(ranks), dist.get_world_size(ranks))
    return [(inputs.to(HALF.get(case.precision, torch.float32)), labels) for inputs, labels in parts]


def train(engine, case, steps=None, alter=lambda loss, step: loss):
    """The loop of DeepSpeed's tutorial."""
    for step in range(case.steps) if steps is None else steps:
        for inputs, labels in my_batches(engine, case, step):
            engine.backward(alter(criterion(engine(inputs), labels), step))
            engine.step()
    return engine


def weights_of(engine):
    """The master weights, gathered, by name."""
    from deepspeed.utils import safe_get_full_fp32_param

    masters = {}
    if hasattr(engine.optimizer, "fp32_groups"):
        for pair in zip(engine.optimizer.fp16_groups, engine.optimizer.fp32_groups, strict=True):
            masters.update(zip(*pair, strict=True))
    weights = {}
    for name, parameter in engine.module.named_parameters():
        # DeepSpeed's own view of the masters takes no account of round_robin_gradients.
        if not parameter.requires_grad:
            continue
        whole = parameter.dtype == torch.float32 and not hasattr(parameter, "ds_id")
        value = parameter if whole else masters.get(parameter)
        weights[name] = (safe_get_full_fp32_param(parameter) if value is None else value).detach().clone()
    return weights


def outcome(engine):
    norm = engine.get_global_grad_norm()
    return {"weights": weights_of(engine), "stats": sps_triton.stats(engine), "grad_norm": float(norm)}


def run(case):
    return outcome(train(engine_for(case), case))


def one_process(case, steps=None, model=None, groups=two_groups, schedule=None, target=None, factor=1):
    """The same global batches with no DeepSpeed. In 16 bits, the forward sees rounded master weights."""
    model = network() if model is None else model
    dtype = HALF.get(case.precision, torch.float32)
    model.to(dtype).float()
    optimizer = case.optimizer(groups(model), process_group="local")
    optimizer.trains_in(model)
    scheduler = schedule and schedule(optimizer)
    for step in range(case.steps) if steps is None else steps:
        inputs, labels = batch(step)
        rounded = {name: parameter.to(dtype) for name, parameter in model.named_parameters()}
        with torch.autocast("cpu", HALF.get(case.autocast), enabled=bool(case.autocast)):
            logits = torch.func.functional_call(model, rounded, inputs.to(dtype))
        optimizer.backward(factor * criterion(logits, labels), target and target(inputs))
        for parameter in model.parameters():
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)  # as DeepSpeed does for any optimizer
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    stats = sps_triton.stats(optimizer)
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    return {"weights": weights, "stats": stats, "grad_norm": stats["grad_norm"]}


def distance(found, expected):
    """The largest difference in any weight that `found` has."""
    return max(
        (value - expected["weights"][name]).abs().max().item() for name, value in found["weights"].items()
    )


# In 16 bits the ranks round their parts of the gradient, where one process rounds the whole.
TOLERANCE = {"fp32": 1e-5, "fp16": 1e-3, "bf16": 5e-3}


def assert_matches(ranks, expected, precision="fp32"):
    tolerance = TOLERANCE[precision]
    # The step size follows small differences of losses, which one process's own 16-bit rounding moves by 3%.
    keys = ["loss", "target", "grad_norm"] + ["step_size"] * (precision == "fp32")
    for found in ranks:
        assert distance(found, expected) < tolerance
        assert found["stats"] == ranks[0]["stats"]
        assert found["stats"]["step"] == expected["stats"]["step"]
        for key in keys:
            assert abs(found["stats"][key] - expected["stats"][key]) <= 3 * tolerance * expected["stats"][key]
        assert abs(found["grad_norm"] / expected["grad_norm"] - 1) < 3 * tolerance


def assert_near(ranks, expected):
    """For 8-bit state, whose rounding goes by the shards. It moves an element's step by a few per cent."""
    start = {"weights": dict(network().named_parameters())}
    for found in ranks:
        assert distance(found, ranks[0]) == 0
        assert distance(found, expected) < 0.05 * distance(expected, start)
        assert found["stats"]["step"] == expected["stats"]["step"]


def assert_same(found, expected):
    assert found["stats"] == expected["stats"]
    assert distance(found, expected) == 0


def error_of(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"
