"""Lightning's Trainer and Fabric. Their `backward` gives the loss, unless DeepSpeed's engine takes it."""

from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ..optim import PolyakOptimizer, find_optimizer
from . import reach
from .registry import Host, Original


class Strategy(Protocol):
    lightning_module: Any
    model: Module
    optimizers: list[Optimizer]
    root_device: Any


def _ours(optimizers: Any) -> list[PolyakOptimizer]:
    return [optimizer for optimizer in map(find_optimizer, optimizers) if optimizer is not None]


def _bind(host: Host, optimizer: PolyakOptimizer, modules: list[Module], strategy: Strategy) -> None:
    host.require()
    if strategy.root_device.type == "xla":
        raise RuntimeError("sps-triton does not support XLA: use DDP, FSDP or DeepSpeed.")
    optimizer.check_backend()
    for module in modules:
        if reach.trains(optimizer, module):
            optimizer.trains_in(module)


def _setup_optimizers(host: Host, original: Original[None], strategy: Strategy, trainer: object) -> None:
    original(strategy, trainer)
    for optimizer in _ours(strategy.optimizers):
        _bind(host, optimizer, [strategy.lightning_module], strategy)


def _backward(
    original: Original[object], strategy: Strategy, closure_loss: Tensor, *args: object, **kwargs: object
) -> object:
    run = partial(original, strategy, closure_loss, *args, **kwargs)
    if not (ours := _ours(strategy.optimizers)):
        return run()
    if automatic := strategy.lightning_module.automatic_optimization:
        # The loop has divided the loss that training_step returned.
        ours[0].window.divide_next_target(strategy.lightning_module.trainer.accumulate_grad_batches)
    if ours[0].host_step is not None:  # DeepSpeed would divide it once more
        return run(scale_wrt_gas=False) if automatic else run()
    if len(strategy.optimizers) == 1:
        return reach.hand_over(run, closure_loss, ours, ours)
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in strategy.model.modules()):
        raise RuntimeError(
            "FSDPStrategy joins the parameters of several optimizers, so it cannot be told which of them a "
            "loss is for: use one optimizer, DDP, or ModelParallelStrategy with fully_shard."
        )
    return reach.hand_over(run, closure_loss, ours, reach.reached(ours, closure_loss))


class _SetUp:
    """What one Fabric has set up, of which it keeps no list itself."""

    def __init__(self) -> None:
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        self.modules: WeakKeyDictionary[Module, object] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _SetUp, ()

    @property
    def contested(self) -> bool:
        return len(self.optimizers) > 1 or len(self.modules) > 1

    def ours(self) -> list[PolyakOptimizer]:
        return [optimizer for optimizer in _ours(self.optimizers) if optimizer.host_step is None]


def _setup(host: Host, original: Original[object], fabric: Any, *args: object, **kwargs: object) -> object:
    result, known = original(fabric, *args, **kwargs), vars(fabric).setdefault("_polyak_set_up", _SetUp())
    for item in result if isinstance(result, tuple) else [result]:
        if isinstance(item, Module):
            known.modules[item] = None
        elif isinstance(item, Optimizer):
            known.optimizers.add(find_optimizer(item) or item)
    for optimizer in known.ours():
        _bind(host, optimizer, list(known.modules), fabric.strategy)
        if known.contested:
            reach.stamp_all(known.modules)
    return result


def _fabric_backward(
    original: Original[None], fabric: object, tensor: Tensor, *args: object, **kwargs: object
) -> None:
    run, known = partial(original, fabric, tensor, *args, **kwargs), vars(fabric).get("_polyak_set_up")
    if not (known and (ours := known.ours())):
        return run()
    return reach.hand_over(run, tensor, ours, reach.reached(ours, tensor) if known.contested else ours)


_BINDS, _LOSS = "It tells the optimizer its module.", "The step needs the loss."
# Each is published under two names.
for _package in ("lightning.pytorch", "pytorch_lightning"):
    _host, _where = Host(_package), f"{_package}.strategies.strategy:Strategy"
    _host.patch(f"{_where}.setup_optimizers", why=_BINDS)(partial(_setup_optimizers, _host))
    _host.patch(f"{_where}.backward", why=_LOSS)(_backward)
for _package in ("lightning.fabric", "lightning_fabric"):
    _host, _where = Host(_package), f"{_package}.fabric:Fabric"
    for _name in ("setup", "setup_module", "setup_optimizers"):
        _host.patch(f"{_where}.{_name}", why=_BINDS)(partial(_setup, _host))
    _host.patch(f"{_where}.backward", why=_LOSS)(_fabric_backward)
