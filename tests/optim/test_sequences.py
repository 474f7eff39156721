"""Any order of the things that programs do to an optimizer, against the reference."""

import copy
import gc
import math
import pickle
import tracemalloc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from sps_triton import SPSAdam, stats
from tests.problems import assert_follows, give_gradients, listed, parameters, step_both, with_reference


class Run:
    def __init__(self, rule, place):
        self.place, self.abandoned = place, []
        self.optimizer, self.reference = with_reference(rule, self.new(), place.backend, warmup_steps=2)

    def new(self):
        return parameters((3, 5), (37,), dtype=torch.float64, device=self.place.device)

    def abandon(self, tensors):
        self.abandoned += [(tensor, tensor.clone()) for tensor in tensors]

    def step(self, _, loss=2.0):
        self.optimizer.zero_grad()
        self.reference.params = listed(self.optimizer)
        give_gradients([p for p in listed(self.optimizer) if p.requires_grad])
        step_both(self.optimizer, self.reference, loss)

    def skip(self, p):
        self.step(p, math.nan)

    def reload(self, _):
        old = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        self.optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))
        self.abandon(old)

    def add_group(self, _):
        group = {"params": self.new(), "lr": 0.5, "weight_decay": 0.1}
        self.reference.add_group(group)
        self.optimizer.add_param_group(group)

    def freeze_or_thaw(self, p):
        p.requires_grad_(not p.requires_grad)

    def move(self, p):
        self.abandon([p.data])
        p.data = p.data.clone()

    def transpose_memory(self, p):
        p.data = p.data.t().contiguous().t()

    def replace(self, p):
        self.abandon([p.data])
        twin = nn.Parameter(p.detach().clone(), p.requires_grad)
        for group in self.optimizer.param_groups:
            group["params"] = [twin if each is p else each for each in group["params"]]
        if p in self.optimizer.state:
            self.optimizer.state[twin] = self.optimizer.state.pop(p)

    def deepcopy(self, _):
        self.abandon(p.data for p in listed(self.optimizer))
        self.optimizer = copy.deepcopy(self.optimizer)

    def pickle(self, _):
        self.optimizer = pickle.loads(pickle.dumps(self.optimizer))


ACTIONS = "skip reload add_group freeze_or_thaw move transpose_memory replace deepcopy pickle".split()  # noqa: SIM905


@settings(max_examples=8)
@given(actions=st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 9)), min_size=3, max_size=5))
def test_any_sequence_of_operations(place, rule, actions):
    torch.manual_seed(0)
    run = Run(rule, place)
    run.step(None)
    for action, index in actions:
        params = listed(run.optimizer)
        getattr(run, action)(params[index % len(params)])
        run.step(None)
    assert_follows(run.optimizer, run.reference, steps=6)
    assert stats(run.optimizer)["step"] == run.reference.t
    assert all(torch.equal(*pair) for pair in run.abandoned)


@pytest.mark.filterwarnings("ignore:.*steps of size zero")
def test_a_run_long_past_convergence_stays_finite_with_flat_memory():
    (x,) = parameters((16,))
    curvature = torch.logspace(-1, 1, 16)
    optimizer = SPSAdam([x])

    def run(steps):
        for _ in range(steps):
            x.grad = curvature * x.detach()
            optimizer.step(loss=x.grad @ x.detach() / 2)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    run(18_000)
    tracemalloc.start()
    before, after = run(200), run(1800)
    tracemalloc.stop()
    assert after - before < 8 * 1800
    assert x.abs().max() < 1e-6
    assert stats(optimizer)["skipped"] == 0
