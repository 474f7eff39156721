"""The patches of `DeepSpeedEngine`. With any other optimizer each runs the original and nothing else."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...optim import PolyakOptimizer, SPSMuon
from ...targets import students
from ..registry import Original
from . import config, modes
from .binding import Binding
from .host import ENGINE, HOST, SETTINGS, Engine, nothing
from .matrices import Matrices, ends_in_a_head, set_apart
from .topology import Topology

# A key that the Trainer's adapter adds to the config: no scheduler knows the optimizer's groups yet.
MAY_REGROUP = "_polyak_may_regroup"
_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"


@HOST.patch(f"{_ENGINE}._is_supported_optimizer", why="A config may name a Polyak optimizer.")
def _is_supported_optimizer(original: Original[bool], engine: Engine, optimizer_name: str) -> bool:
    if original(engine, optimizer_name):
        return True
    config.refuse_misspelling(optimizer_name)
    if config.rule_named(optimizer_name) is None:
        return False
    HOST.require()
    return True


@HOST.patch(f"{_ENGINE}._configure_optimizer", why="It builds a Polyak optimizer, and binds it to ZeRO.")
def _configure_optimizer(
    original: Original[None], engine: Engine, client_optimizer: Any, model_parameters: list[Any]
) -> None:
    named = config.rule_named(getattr(getattr(engine, "_config", None), "optimizer_name", None))
    if client_optimizer is None and named is None:
        return original(engine, None, model_parameters)
    is_factory = callable(client_optimizer) and not isinstance(client_optimizer, Optimizer)
    optimizer: Any = client_optimizer(model_parameters) if is_factory else client_optimizer
    if optimizer is not None and not isinstance(optimizer, PolyakOptimizer):
        if named is not None:
            raise ValueError(
                f"The config names {named.__name__}, but deepspeed.initialize() was given "
                f"{type(optimizer).__name__} and would train with that: remove its optimizer= argument."
            )
        return original(engine, (lambda _: optimizer) if is_factory else optimizer, model_parameters)

    from deepspeed.moe.utils import configure_moe_param_groups
    from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS

    HOST.require()
    ENGINE.require(engine)
    SETTINGS.require(settings := engine._config)
    config.check_config(given := settings._param_dict)
    modes.refuse_unknown_that_deepspeed_reads(engine)
    if optimizer is None and named is not None:
        groups = configure_moe_param_groups(model_parameters) if engine.has_moe_layers else model_parameters
        optimizer = named(groups, **config.optimizer_options(given["optimizer"].get("params")))
    elif optimizer is not None and engine.has_moe_layers and given.get(MAY_REGROUP):
        _set_experts_apart(optimizer.param_groups)
    if isinstance(optimizer, SPSMuon):
        optimizer.trains_in(engine.module, ends_in_a_head(engine))
        if client_optimizer is None or given.get(MAY_REGROUP):
            set_apart(optimizer)
    topology = Topology(engine, optimizer)
    matrices = Matrices(engine, optimizer, topology) if isinstance(optimizer, SPSMuon) else None

    settings.gradient_clipping, settings.zero_force_ds_cpu_optimizer = 0.0, False
    if type(optimizer) not in ZERO_SUPPORTED_OPTIMIZERS:
        ZERO_SUPPORTED_OPTIMIZERS.append(type(optimizer))
    # A wrapper steps the optimizer once for each group, and at stage 0 also when it is built.
    optimizer.host_step = nothing
    original(engine, optimizer, model_parameters)
    binding = vars(engine)["_polyak_binding"] = Binding(engine, optimizer, topology)
    if matrices:
        matrices.bind(binding.layout)
    optimizer.check_backend()
    autocast = engine.torch_autocast_dtype() if engine.torch_autocast_enabled() else None
    students.bind(optimizer, engine, autocast)  # type: ignore[arg-type]


def _set_experts_apart(groups: list[dict[str, Any]]) -> None:
    """ZeRO wants them in groups of their own, and AutoEP makes them only inside `initialize`."""
    from deepspeed.moe.utils import configure_moe_param_groups

    for i, group in enumerate(groups):
        group["name"] = group["name"] if "moe" in group else f"group {i}"
        group.pop("param_names", None)
    groups[:] = configure_moe_param_groups(groups)


@HOST.patch(f"{_ENGINE}.backward", why="The step needs the loss.")
def _backward(
    original: Original[Tensor],
    engine: Engine,
    loss: Tensor,
    retain_graph: bool = False,
    scale_wrt_gas: bool = True,
) -> Tensor:
    # An engine hands the names that it lacks on to its model.
    if (binding := vars(engine).get("_polyak_binding")) is None:
        return original(engine, loss, retain_graph, scale_wrt_gas)
    divisor = engine.gradient_accumulation_steps() if scale_wrt_gas else 1
    return binding.backward(lambda part: original(engine, part, retain_graph, False), loss, divisor)
