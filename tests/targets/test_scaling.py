"""A target is scaled as its loss was, or the backward is refused."""

import gc
import weakref
from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from sps_triton import SPSAdam, Teacher, stats
from sps_triton.targets import students
from sps_triton.targets.teachers.losses import divides_by_items
from tests import language
from tests.hosts import hosts

pytestmark = pytest.mark.usefixtures("hosts_on_the_cpu")


@dataclass(frozen=True)
class Frozen:
    loss: torch.Tensor


class Regressor(nn.Linear):
    def __init__(self, wrap=lambda loss: loss):
        super().__init__(3, 2)
        self.wrap = wrap

    def forward(self, inputs, labels):
        return self.wrap(nn.functional.mse_loss(super().forward(inputs), labels))


class Run:
    def __init__(self, network=None):
        from accelerate import Accelerator

        hosts.reset()
        self.host, self.teacher, network = Accelerator(cpu=True), Regressor(), network or Regressor()
        optimizer = SPSAdam(network.parameters(), target=Teacher(self.teacher), backend="torch")
        self.network, self.optimizer = self.host.prepare(network, optimizer)

    def target(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        return pytest.approx(stats(self.optimizer)["target"], 1e-5)


def batch():
    return torch.randn(5, 3), torch.randn(5, 2)


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda loss: [loss, "text"], lambda output: output[0]),
        (lambda loss: {"loss": loss}, lambda output: output["loss"]),
        (lambda loss: namedtuple("Output", "logits loss")(None, loss), lambda output: output.loss),
        (lambda loss: UserDict(loss=loss), lambda output: output["loss"]),
        (Frozen, lambda output: output.loss),
    ],
)
def test_each_kind_of_output_keeps_its_type_and_gets_its_target(wrap, unwrap):
    run, data = Run(Regressor(wrap)), batch()
    output = run.network(*data)
    assert type(output).__name__ == type(wrap(None)).__name__
    run.host.backward(unwrap(output) / 4)
    assert run.teacher(*data).item() / 4 == run.target()


def test_losses_that_are_mixed_interleaved_and_backpropagated_twice():
    run, data = Run(), [batch() for _ in range(3)]
    first, second = (run.network(*each) for each in data[:2])
    run.host.backward(first, retain_graph=True)
    run.host.backward(0.5 * second)
    run.host.backward(2 * first + 4 * run.network(*data[2]) + run.network.weight.square().sum())
    wanted = sum(factor * run.teacher(*each).item() for factor, each in zip((3, 0.5, 4), data, strict=True))
    assert wanted == run.target()


@pytest.mark.parametrize(
    "change",
    [
        lambda loss, _: loss.exp(),
        lambda loss, _: loss + loss.square(),
        lambda loss, _: (loss - 9).abs() + 9,
        lambda loss, network: loss * network.bias[0],
        torch.compile(lambda loss, _: (2 * loss).exp() * 3, backend="aot_eager"),
    ],
)
def test_what_is_no_constant_factor_is_refused_before_the_backward(change):
    run = Run()
    with pytest.raises(RuntimeError, match=r"cannot be scaled.*set_target"):
        run.host.backward(change(run.network(*batch()), run.network))
    assert run.network.weight.grad is None


@pytest.mark.parametrize("how", ["before prepare", "after prepare", "in place", "whole step"])
def test_compiled(how):
    torch.compiler.reset()
    options = {"backend": "aot_eager"}
    run = Run(torch.compile(Regressor(), fullgraph=True, **options) if how == "before prepare" else None)
    network = torch.compile(run.network, **options) if how == "after prepare" else run.network
    if how == "in place":
        network.compile(**options)
    factor = 1 if how == "whole step" else 0.5

    def step(data):
        loss = network(*data)
        run.host.backward(loss if factor == 1 else factor * loss)

    for data in (batch(), batch(), batch()):
        (torch.compile(step, **options) if how == "whole step" else step)(data)
        assert factor * run.teacher(*data).item() == run.target()


def test_a_bound_module_inside_another_is_counted_once():
    run, data = Run(), batch()
    outer = nn.DataParallel(run.network)
    students.bind(run.optimizer.optimizer, outer)
    run.host.backward(outer(*data))
    assert run.teacher(*data).item() == run.target()


def test_a_batch_is_freed_with_its_loss_or_after_its_step():
    run, kept, batches = Run(), [], []
    for backpropagated in (False, True, False):
        inputs, labels = batch()
        loss = run.network(inputs, labels)
        if backpropagated:
            run.host.backward(loss)
            run.target()
            kept.append(loss)
        batches.append(weakref.ref(labels))
    del inputs, labels, loss
    gc.collect()
    assert [reference() for reference in batches] == [None] * 3


def test_the_probe_tells_who_divides_by_the_count_also_without_labels():
    data = {**language.collate(language.rows(2)), "num_items_in_batch": 7}
    for labels in (data["labels"], torch.full_like(data["labels"], -100)):
        found = [
            divides_by_items(language.model(kind), {**data, "labels": labels}) for kind in ("llama", "t5")
        ]
        assert found == [True, False]


def test_what_a_model_has_added_to_its_output_stays():
    network = language.model()
    network.register_forward_hook(lambda _, __, output: output.__setitem__("extra", 7))
    optimizer = SPSAdam(network.parameters(), target=Teacher(language.teacher()))
    students.bind(optimizer, network)
    output = network(**(data := language.collate(language.rows(2))))
    assert output.extra == 7 and output.loss is output[0]
    assert optimizer.window.marks.target(output.loss).item() == pytest.approx(
        language.teacher()(**data).loss.item()
    )
