"""The patches of `DeepSpeedEngine`. With any other optimizer each runs the original and nothing else."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...engine.options import refuse_adam_lr
from ...optim import PolyakOptimizer
from ...targets import students
from ...versions import bounds, tested
from . import config
from .binding import Binding
from .checkpoints import Checkpoints
from .host import HOST, nothing
from .layouts import Flat
from .topology import Topology

Original = Callable[..., Any]


def install(module: ModuleType) -> None:
    engine = getattr(module, "DeepSpeedEngine", module)
    for patch in (
        _is_supported_optimizer,
        _configure_basic_optimizer,
        _do_optimizer_sanity_check,
        _configure_optimizer,
        _configure_lr_scheduler,
        backward,
    ):
        HOST.patch(engine, patch.__name__, patch)


def binding_of(engine: Any) -> Binding | None:
    # An engine hands the names that it lacks on to its model.
    return vars(engine).get("_polyak_binding")


def _is_supported_optimizer(original: Original, engine: Any, optimizer_name: str) -> bool:
    if original(engine, optimizer_name):
        return True
    config.refuse_misspelling(optimizer_name)
    if config.rule_named(optimizer_name) is None:
        return False
    HOST.require()
    return True


def _configure_basic_optimizer(original: Original, engine: Any, model_parameters: Any) -> Any:
    rule = config.rule_named(engine.optimizer_name())
    if rule is None:
        return original(engine, model_parameters)
    HOST.require(engine._config, "_param_dict")
    config.check_config(engine._config._param_dict)
    return rule(model_parameters, **config.optimizer_options(engine.optimizer_params()))


def _configure_optimizer(
    original: Original, engine: Any, client_optimizer: Any, model_parameters: Any
) -> None:
    def admit(optimizer: Any) -> Any:
        named = config.rule_named(getattr(engine._config, "optimizer_name", None))
        if isinstance(optimizer, PolyakOptimizer):
            HOST.require(engine._config, "zero_force_ds_cpu_optimizer")
            engine._config.zero_force_ds_cpu_optimizer = False
        elif named is not None:
            raise ValueError(
                f"The config names {named.__name__}, but deepspeed.initialize() was given "
                f"{type(optimizer).__name__} and would train with that: remove its optimizer= argument."
            )
        return optimizer

    if callable(client_optimizer) and not isinstance(client_optimizer, Optimizer):
        original(engine, lambda given: admit(client_optimizer(given)), model_parameters)
    else:
        original(engine, None if client_optimizer is None else admit(client_optimizer), model_parameters)
    if (topology := vars(engine).pop("_polyak_topology", None)) is not None:
        binding = engine._polyak_binding = Binding(engine, engine.basic_optimizer, topology)
        binding.optimizer.check_backend()
        autocast = engine.torch_autocast_dtype() if engine.torch_autocast_enabled() else None
        students.bind(binding.optimizer, engine, autocast)
        if isinstance(binding.layout, Flat):
            Checkpoints(binding.layout)
        HOST.require()  # the wrapper's patches too


def _do_optimizer_sanity_check(original: Original, engine: Any, basic_optimizer: Any) -> Any:
    """This comes once the optimizer is built, and before it is wrapped."""
    optimizer = basic_optimizer
    if not isinstance(optimizer, PolyakOptimizer):
        return original(engine, optimizer)
    from deepspeed import __version__
    from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS
    from torch.torch_version import TorchVersion

    # Earlier releases lose accumulated gradients, or the optimizer's state on resuming.
    if TorchVersion(__version__) < bounds("deepspeed")[0]:
        raise RuntimeError(f"sps-triton needs DeepSpeed {tested('deepspeed')}, not {__version__}: update it.")
    HOST.require(engine._config, "_param_dict", "gradient_clipping")
    config.check_config(engine._config._param_dict)
    engine._polyak_topology = Topology(engine, optimizer)

    engine._config.gradient_clipping = 0.0
    if type(optimizer) not in ZERO_SUPPORTED_OPTIMIZERS:
        ZERO_SUPPORTED_OPTIMIZERS.append(type(optimizer))
    # A wrapper calls this once for each group, and at stage 0 also when it is built.
    optimizer.host_step = nothing
    # Some versions divide by the accumulation count here, in a hook on the model's outputs.
    engine._backward_prologue_per_tensor = lambda gradient: gradient
    return original(engine, optimizer)


def _configure_lr_scheduler(original: Original, engine: Any, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    peaks = getattr(engine.lr_scheduler, "max_lrs", None)
    if peaks and (binding := binding_of(engine)) is not None:
        refuse_adam_lr(binding.optimizer.name, float(max(peaks)), "the scheduler's peak lr")


def backward(original: Original, engine: Any, *args: Any, **kwargs: Any) -> Any:
    if (binding := binding_of(engine)) is None:
        return original(engine, *args, **kwargs)

    def run(loss: Any, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Any:
        if not (isinstance(loss, Tensor) and loss.requires_grad and loss.numel() == 1):
            raise ValueError(
                "engine.backward() needs the loss as one number, in a tensor that requires grad."
            )
        divisor = engine.gradient_accumulation_steps() if scale_wrt_gas else 1
        return binding.backward(lambda part: original(engine, part, retain_graph, False), loss, divisor)

    return run(*args, **kwargs)
