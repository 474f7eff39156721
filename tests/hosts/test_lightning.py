"""Lightning's Trainer and Fabric against a plain loop, in one process and on two ranks."""

import logging
from contextlib import nullcontext
from functools import partial

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.fabric import plugins as fabric_plugins
from lightning.fabric import strategies as fabric_strategies
from lightning.pytorch import plugins, strategies
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from sps_triton import SPSAdam, SPSMuon, set_target, stats
from tests.hosts import hosts
from tests.launch import on_ranks
from tests.problems import batches, loss_of

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")

OPTIONS = {"warmup_steps": 2, "backend": "torch", "eps": 1e-3}
STEPS, PARTS, TARGET = 4, 2, 0.25
RULES = {
    "adam": lambda module: SPSAdam(module.parameters(), **OPTIONS),
    "muon": lambda module: SPSMuon(module, **OPTIONS),
    "told": lambda module: SPSMuon(module.parameters(), **OPTIONS),
}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(6, 17), nn.Tanh(), nn.Linear(17, 9), nn.Tanh(), nn.Linear(9, 3))


def flat(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def micro_batches(parts=PARTS):
    """This rank's."""
    rank, ranks = dist.get_rank() if dist.is_initialized() else 0, hosts.world()
    cut = [list(zip(x.chunk(parts * ranks), y.chunk(parts * ranks), strict=True)) for x, y in batches(STEPS)]
    return [batch for step in cut for batch in step[rank::ranks]]


def plain(rule="adam", sign=1):
    optimizer = RULES[rule.replace("told", "muon")](model := network())
    for x, y in batches(STEPS):
        optimizer.zero_grad()
        optimizer.backward(loss_of(model, (x, sign * y)), TARGET)
        optimizer.step()
    return {"weights": flat(model), "stats": stats(optimizer)}


def assert_plain(run, tolerance=1e-4, **how):
    assert not isinstance(run, str), run
    wanted = plain(**how)
    assert (run["weights"] - wanted["weights"]).norm() < tolerance * (
        wanted["weights"] - flat(network())
    ).norm()
    for name in ("step", "loss", "target", "grad_norm", "step_size"):
        assert run["stats"][name] == pytest.approx(wanted["stats"][name], tolerance), name


def outcome(wrapper, model, optimizer):
    held, gathered = hosts.elements(model.parameters()) / len(flat(network())), nullcontext()
    if isinstance(wrapper, FullyShardedDataParallel):
        gathered = FullyShardedDataParallel.summon_full_params(wrapper, writeback=False)
    elif hasattr(next(model.parameters()), "ds_id"):
        import deepspeed

        gathered = deepspeed.zero.GatheredParameters(list(model.parameters()))
    with gathered:
        return {"weights": flat(model), "stats": stats(optimizer), "held": held}


def task(rule="adam", manual=False, library=lightning.pytorch):
    class Task(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = network(), not manual

        def training_step(self, batch, index):
            loss, optimizer = loss_of(self.net, batch), self.optimizers()
            set_target(optimizer, TARGET / PARTS if manual else TARGET)
            if not manual:
                return loss
            self.manual_backward(loss / PARTS)
            if index % PARTS == PARTS - 1:
                self.clip_gradients(optimizer, 0.01)
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return RULES[rule](self)

    return Task()


def fit(module, library=lightning.pytorch, data=None, resume=None, save=None, **given):
    if module.automatic_optimization:
        given = {"accumulate_grad_batches": PARTS, "gradient_clip_val": 0.01, **given}
    trainer = library.Trainer(**{"accelerator": "cpu", "max_epochs": 1, **QUIET, **given})
    trainer.fit(module, data or iter(micro_batches()), ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    return outcome(trainer.strategy.model, module, trainer.optimizers[0])


def resumed(path, rule="adam", given=dict):
    first, second = micro_batches()[: 2 * PARTS], micro_batches()[2 * PARTS :]
    loader = partial(torch.utils.data.DataLoader, batch_size=None)
    fit(task(rule), data=loader(first), save=path, use_distributed_sampler=False, **given())
    return fit(
        task(rule), data=loader(second), resume=path, max_epochs=2, use_distributed_sampler=False, **given()
    )


def woven(fabric, rule="adam", clips=True, apart=False):
    model = network()
    if apart:
        model = fabric.setup_module(model)
        optimizer = fabric.setup_optimizers(RULES[rule](model))
    else:
        model, optimizer = fabric.setup(model, RULES[rule](model))
    for index, batch in enumerate(micro_batches()):
        last = index % PARTS == PARTS - 1
        with fabric.no_backward_sync(model, enabled=not last) if clips else nullcontext():
            set_target(optimizer, TARGET / PARTS)
            fabric.backward(loss_of(model, batch) / PARTS)
        if last:
            if clips:
                fabric.clip_gradients(model, optimizer, max_norm=0.01)
            optimizer.step()
            optimizer.zero_grad()
    return outcome(model._forward_module, model, optimizer)


def fp16(kind, scale=256.0):
    """By its name alone, Lightning would give a CPU bfloat16 and no scaler."""
    return kind.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_accumulation_and_clipping_match_the_plain_loop(rule, manual):
    assert_plain(fit(task(rule, manual)), rule=rule)


@pytest.mark.parametrize("manual", [False, True])
def test_fp16_with_a_loss_scale(manual):
    assert_plain(fit(task(manual=manual), plugins=fp16(plugins)), 0.01)


def test_a_step_that_overflows_is_skipped_and_its_losses_are_dropped():
    precision, (x, y) = fp16(plugins), micro_batches()[0]
    run = fit(task(), data=iter([(x, 1e6 * y)] * PARTS + micro_batches()), plugins=precision)
    assert (run["stats"]["skipped"], precision.scaler.get_scale()) == (1, 128)
    assert_plain(run, 0.01)


@pytest.mark.parametrize("rule", ["adam", "told"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, rule):
    assert torch.equal(resumed(tmp_path / "saved.ckpt", rule)["weights"], fit(task(rule))["weights"])


def test_the_packages_under_their_other_names():
    import lightning_fabric
    import pytorch_lightning

    assert_plain(fit(task(library=pytorch_lightning), pytorch_lightning))
    assert_plain(woven(lightning_fabric.Fabric(accelerator="cpu")))


class Pair(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.nets, self.automatic_optimization = nn.ModuleList([network(), network()]), False

    def training_step(self, batch, index):
        for net, optimizer, sign in zip(self.nets, self.optimizers(), (1, -1), strict=True):
            set_target(optimizer, TARGET)
            self.manual_backward(loss_of(net, (batch[0], sign * batch[1])))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [RULES["adam"](net) for net in self.nets]


@pytest.mark.parametrize("host", ["trainer", "fabric"])
def test_each_of_two_optimizers_gets_its_own_loss(host):
    pair = Pair()
    if host == "trainer":
        fit(pair, data=iter(batches(STEPS)))
    else:
        _kept = lightning.Fabric(accelerator="cpu").setup(pair, *pair.configure_optimizers())
        for batch in batches(STEPS):
            pair.training_step(batch, 0)
    for net, optimizer, sign in zip(pair.nets, pair.optimizers(), (1, -1), strict=True):
        assert_plain({"weights": flat(net), "stats": stats(optimizer)}, sign=sign)


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_fabric_matches_the_plain_loop(rule, apart):
    assert_plain(woven(lightning.Fabric(accelerator="cpu"), rule, apart=apart), rule=rule)


def test_fabric_in_fp16():
    assert_plain(woven(lightning.Fabric(accelerator="cpu", plugins=fp16(fabric_plugins))), 0.01)


def test_adamw_is_still_clipped_and_accumulated():
    module, twin = task(), network()
    module.training_step = lambda batch, *_: loss_of(module.net, batch)
    module.configure_optimizers = lambda: torch.optim.AdamW(module.parameters(), eps=1e-3)
    options = {"accumulate_grad_batches": PARTS, "gradient_clip_val": 0.01, **QUIET}
    lightning.Trainer(accelerator="cpu", max_epochs=1, **options).fit(module, iter(micro_batches()))
    optimizer = torch.optim.AdamW(twin.parameters(), eps=1e-3)
    for batch in batches(STEPS):
        optimizer.zero_grad()
        loss_of(twin, batch).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.01)
        optimizer.step()
    torch.testing.assert_close(flat(module), flat(twin))


HOSTS = ("ddp", "fsdp", "zero2", "zero3")


def strategy(kinds, host):
    """Lightning keeps FSDP and DeepSpeed for GPUs. These subclasses lack only that check."""
    if host == "ddp":
        return kinds.DDPStrategy()
    if host == "fsdp":
        on_cpu = type("OnCpu", (kinds.FSDPStrategy,), {})
        return on_cpu(auto_wrap_policy={nn.Linear})
    on_cpu = type(
        "OnCpu", (kinds.DeepSpeedStrategy,), {"setup_environment": kinds.DDPStrategy.setup_environment}
    )
    buckets = {"reduce_bucket_size": 500, "allgather_bucket_size": 500, "logging_batch_size_per_gpu": 1}
    return on_cpu(stage=int(host[-1]), overlap_comm=False, **buckets)


def on_two_ranks(folder):
    from tests.hosts.deepspeed import runs

    runs.start()
    logging.getLogger("lightning").setLevel(logging.ERROR)
    hosts.let_fsdp_save_on_a_cpu()
    for kinds in (strategies, fabric_strategies):
        kinds.deepspeed._validate_device_index_selection = lambda _: None
    deepspeed, wrap = runs.import_deepspeed(), FullyShardedDataParallel.__init__
    initialize = deepspeed.initialize
    deepspeed.initialize = lambda args, **kwargs: initialize(**kwargs)  # `args` has only the card's number
    FullyShardedDataParallel.__init__ = lambda self, *args, **kwargs: wrap(
        self, *args, **{**kwargs, "device_id": torch.device("cpu")}
    )

    def given(host, **more):
        # Lightning has no clipping by norm under FSDP, for any optimizer.
        how = "value" if host == "fsdp" else "norm"
        return {"strategy": strategy(strategies, host), "devices": 2, "gradient_clip_algorithm": how, **more}

    def fabric(host, rule):
        made = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy(fabric_strategies, host))
        made.launch()
        return woven(made, rule, clips=not host.startswith("zero"))

    cases = {}
    for host in HOSTS:
        for rule in RULES:
            cases["trainer", host, rule] = lambda h=host, r=rule: fit(task(r), **given(h))
            cases["fabric", host, rule] = partial(fabric, host, rule)
        cases["resumed", host, "adam"] = partial(resumed, f"{folder}/{host}.ckpt", given=partial(given, host))
    cases["manual"] = lambda: fit(task(manual=True), strategy=strategy(strategies, "ddp"), devices=2)
    cases["fp16", "ddp"] = lambda: fit(task(), **given("ddp", plugins=fp16(plugins)))
    cases["fp16", "zero2"] = lambda: fit(task(), **half(given("zero2", precision="16-mixed")))
    cases["pair"] = lambda: fit(
        Pair(), data=iter(batches(1)), strategy=strategy(strategies, "fsdp"), devices=2
    )
    results = hosts.each(cases)
    dist.barrier()
    return results


def half(given):
    given["strategy"].initial_scale_power = 8
    return given


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_ranks(on_two_ranks, 2, str(tmp_path_factory.mktemp("lightning")))


WAYS = [(way, rule) for way in ("trainer", "fabric") for rule in RULES] + [("resumed", "adam")]


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(("way", "rule"), WAYS)
def test_two_ranks_match_the_plain_loop(ranks, way, host, rule):
    for results in ranks:
        assert_plain(run := results[way, host, rule], rule=rule)
        assert (run["held"] < 0.7) == (host in ("fsdp", "zero3"))


def test_manual_optimization_and_fp16_on_two_ranks(ranks):
    assert_plain(ranks[0]["manual"])
    assert_plain(ranks[0]["fp16", "ddp"], 0.01)
    assert_plain(ranks[0]["fp16", "zero2"], 0.01)


def test_two_optimizers_under_fsdp_are_refused(ranks):
    assert "cannot be told which of them a loss is for" in ranks[0]["pair"]


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_batch_for_which_training_step_returns_none_is_passed_over():
    module = task()
    step = module.training_step
    module.training_step = lambda batch, *rest: step(batch, *rest) if batch[0].numel() else None
    nothing = [(torch.empty(0), torch.empty(0))] * PARTS
    assert_plain(fit(module, data=iter(micro_batches()[:PARTS] + nothing + micro_batches()[PARTS:])))
