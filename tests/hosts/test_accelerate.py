"""A plain Accelerate loop in one process."""

from functools import reduce

import pytest
import torch
from accelerate import Accelerator
from torch import nn
from torch._subclasses import FakeTensorMode

import sps_triton
from sps_triton import SPSAdam, Teacher, stats
from sps_triton.backends.choice import resolve
from sps_triton.hosts import accelerate as adapter
from sps_triton.hosts.registry import SEAMS
from tests import language
from tests.hosts import hosts
from tests.language import OPTIONS, assert_identical, assert_same_run

pytestmark = pytest.mark.usefixtures("hosts_on_the_cpu")


def accelerator(steps=4, **options):
    hosts.reset()
    return Accelerator(cpu=True, gradient_accumulation_steps=steps, **options)


def prepared(target="teacher", steps=1, network=None):
    host, network = accelerator(steps), network or language.model()
    target = hosts.data_and_target(target)[1]
    return host, *host.prepare(network, SPSAdam(network.parameters(), target=target, **OPTIONS))


def teachers(batch):
    return language.teacher()(**batch).loss.item()


BATCH = language.collate(language.rows(4))


@pytest.mark.parametrize("target", hosts.TARGETS)
def test_the_tutorials_loop_matches_the_plain_one(target):
    assert_same_run(hosts.accelerate_loop(accelerator(), target), hosts.expected_of_accelerate(target))


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    unbroken = hosts.accelerate_loop(accelerator(), "teacher", save_in=tmp_path)
    assert_identical(hosts.accelerate_loop(accelerator(), "teacher", resume=tmp_path), unbroken)
    assert len(list(tmp_path.glob("model*"))) == 1


def test_a_grad_scaler_is_undone():
    host = accelerator()
    host.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=2)
    assert_same_run(hosts.accelerate_loop(host, "teacher"), hosts.expected_of_accelerate("teacher"))
    assert host.scaler.get_scale() == 8192


@pytest.mark.parametrize("kind", [torch.optim.AdamW, SPSAdam])
def test_an_overflow_is_reported_and_the_scheduler_waits(kind):
    host, network = accelerator(1), nn.Linear(4, 1)
    host.scaler = torch.amp.GradScaler("cpu")
    optimizer = kind(network.parameters())
    network, optimizer, schedule = host.prepare(
        network, optimizer, torch.optim.lr_scheduler.LinearLR(optimizer)
    )
    skipped = []
    for size in (1, 1, 1e36, 1):
        host.backward(size * (network(torch.ones(2, 4)) - 3).square().mean())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        skipped.append(optimizer.step_was_skipped)
    assert (skipped, schedule.scheduler.last_epoch) == ([False, False, True, False], 3)


def test_a_loss_that_calls_backward_itself_finds_its_optimizer_among_several():
    host, networks = accelerator(1), [nn.Linear(2, 1), nn.Linear(2, 1)]
    optimizers = host.prepare(*(SPSAdam(network.parameters()) for network in networks))
    losses = [network(torch.ones(2)).square().sum() for network in networks]
    stand_in = losses[0].detach().requires_grad_()
    stand_in.register_hook(losses[0].backward)
    for loss in (stand_in, losses[1]):
        host.backward(loss)
    for optimizer, loss in zip(optimizers, losses, strict=True):
        optimizer.step()
        assert stats(optimizer)["loss"] == loss.item()


def in_place(loss):
    loss /= 4
    return loss


@pytest.mark.parametrize(
    ("change", "factor"),
    [
        (lambda loss: loss, 1),
        (in_place, 0.25),
        (lambda loss: loss * torch.tensor(3.0) / 2, 1.5),
        (lambda loss: (loss.double() + loss.detach().square()).mean(), 1),
        (lambda loss: sum([loss] * 2000), 2000),
        (lambda loss: reduce(lambda x, _: x / 2 + x / 2, range(100), loss), 1),
        (lambda loss: (loss * torch.tensor([1.0, 2.0])).mean() + loss, 2.5),
        (lambda loss: torch.stack([loss, loss]).sum(), 2),
    ],
)
def test_the_target_is_scaled_as_the_loss_was(change, factor):
    host, network, optimizer = prepared()
    host.backward(change(network(**BATCH).loss))
    optimizer.step()
    assert stats(optimizer)["target"] == pytest.approx(factor * teachers(BATCH), 1e-5)


def test_positional_arguments_and_tuples():
    host, network, optimizer = prepared()
    host.backward(
        network(BATCH["input_ids"], BATCH["attention_mask"], labels=BATCH["labels"], return_dict=False)[0]
    )
    optimizer.step()
    assert stats(optimizer)["target"] == pytest.approx(teachers(BATCH), 1e-5)


def test_forwards_that_are_not_backpropagated_leave_no_target():
    host, network, optimizer = prepared()
    other = language.collate(language.rows(9)[6:])
    loss = network(**BATCH).loss
    network(**other)
    with torch.no_grad():
        network(**other)
    host.backward(loss)
    optimizer.step()
    assert stats(optimizer)["target"] == pytest.approx(teachers(BATCH), 1e-5)


def test_a_loss_of_the_users_own_needs_set_target_in_its_units():
    host, network, optimizer = prepared(steps=2)
    with pytest.raises(RuntimeError, match=r"set_target\(opt, teacher.loss\(batch\)\)"):
        host.backward(language.token_mean(network, language.rows(4)))
    for _ in range(2):
        sps_triton.set_target(optimizer, optimizer.optimizer.target.loss(BATCH))
        host.backward(language.token_mean(network, language.rows(4)))
    optimizer.step()
    assert stats(optimizer)["target"] == pytest.approx(teachers(BATCH), 1e-5)


def test_a_model_that_is_not_from_transformers():
    class Regressor(nn.Linear):
        def forward(self, inputs, labels):
            return nn.functional.mse_loss(super().forward(inputs), labels)

    inputs, labels, taught = torch.randn(5, 3), torch.randn(5, 2), Regressor(3, 2)
    host, network, optimizer = prepared(Teacher(taught), network=Regressor(3, 2))
    host.backward(network(inputs, labels))
    optimizer.step()
    assert stats(optimizer)["target"] == pytest.approx(taught(inputs, labels).item())


def test_a_teacher_that_is_the_student_is_refused_and_nothing_is_frozen():
    network = language.model()
    with pytest.raises(ValueError, match="shares weights"):
        prepared(Teacher(network), network=network)
    assert all(parameter.requires_grad for parameter in network.parameters())


@pytest.mark.parametrize("hidden", [False, True], ids=["plain", "reentrant"])
@pytest.mark.parametrize("second", [SPSAdam, torch.optim.AdamW])
def test_two_optimizers_on_one_accelerator_keep_their_own_losses(second, hidden):
    host, networks = accelerator(1), [language.model(seed=seed) for seed in (0, 3)]
    if hidden:
        networks = [language.with_lora(network) for network in networks]
        for network in networks:
            network.gradient_checkpointing_enable({"use_reentrant": True})
            network.train()
    optimizers = [
        SPSAdam(networks[0].parameters(), target=Teacher(language.teacher())),
        second(networks[1].parameters()),
    ]
    networks, optimizers = host.prepare(*networks), host.prepare(*optimizers)
    losses = [weight * network(**BATCH).loss for weight, network in zip((1, 5), networks, strict=True)]
    for loss in reversed(losses):
        host.backward(loss)
    for optimizer, loss in zip(optimizers, losses, strict=True):
        optimizer.step()
        if isinstance(optimizer.optimizer, SPSAdam):
            assert stats(optimizer)["loss"] == pytest.approx(loss.item())
    assert stats(optimizers[0])["target"] == pytest.approx(teachers(BATCH), 1e-5)


def test_two_trainers_in_turn_do_not_mix():
    first, second = hosts.trainer("teacher"), hosts.trainer("zero")
    assert_same_run(hosts.train(second), hosts.expected("zero"))
    assert_same_run(hosts.train(first), hosts.expected("teacher"))


def test_a_host_whose_insides_changed_stops_ours_alone(monkeypatch):
    seam = next(seam for seam in SEAMS if (seam.owner, seam.names) == ("Accelerator", ("backward",)))
    monkeypatch.setitem(adapter.HOST._unplaced, seam, "accelerate")
    host, network = accelerator(), nn.Linear(2, 2)
    host.prepare(network, torch.optim.AdamW(network.parameters()))
    with pytest.raises(RuntimeError, match=r"changed or removed Accelerator\.backward"):
        host.prepare(SPSAdam(network.parameters()))


def test_a_missing_c_compiler_is_named_once_the_model_is_on_a_card(monkeypatch):
    optimizer = SPSAdam(nn.Linear(2, 2).parameters())
    with FakeTensorMode():
        optimizer.param_groups[0]["params"] = [torch.empty(2, device="cuda")]
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    resolve.cache_clear()
    with pytest.raises(RuntimeError, match="no C compiler"):
        accelerator().prepare(optimizer)
