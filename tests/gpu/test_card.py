"""What only a real card can show."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from sps_triton import SPS, SPSAdam, SPSMuon, stats
from sps_triton.matrices.schedule import BUCKET
from sps_triton.sharding import Ranks
from tests.problems import (
    assert_follows,
    batches,
    give_gradients,
    loss_of,
    network,
    parameters,
    step_both,
    train,
    weights,
    with_reference,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def kernels_of_a_step(rule, count):
    params = parameters(*[(100 + i,) for i in range(count)], device="cuda")
    optimizer, loss = rule(params), torch.ones((), device="cuda")
    give_gradients(params)
    optimizer.step(loss=loss)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        optimizer.step(loss=loss)
        torch.cuda.synchronize()
    on_card = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return sorted(event.name for event in on_card if not event.is_user_annotation)


@pytest.mark.parametrize("count", [1, 500])
def test_a_step_is_three_triton_launches(rule, count):
    assert kernels_of_a_step(rule, count) == ["reduce_kernel", "step_size_kernel", "update_kernel"]


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_step_waits_for_the_card(backend):
    model, data = network("cuda"), batches(25, device="cuda")
    optimizer = SPSAdam(model.parameters(), backend=backend)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=25)
    scaler = torch.amp.GradScaler()
    try:
        for batch in data:
            for _ in range(2):
                optimizer.backward(loss_of(model, batch) / 2, 0.1, scaler=scaler)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            model.zero_grad()
            torch.cuda.set_sync_debug_mode("error")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert stats(optimizer)["step"] == 25


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_muon_neither_waits_for_the_card_nor_needs_more_than_a_few_buckets():
    model = nn.Sequential(*(nn.Linear(2048, 2048, device="cuda") for _ in range(128)))
    optimizer, loss = SPSMuon(model), torch.ones((), device="cuda")
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    needed = torch.cuda.memory_allocated() + 4 * 129 * 2048 * 2050
    optimizer.step(loss=loss)
    torch.cuda.reset_peak_memory_stats()
    try:
        torch.cuda.set_sync_debug_mode("error")
        optimizer.step(loss=loss)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - needed < 10 * 2 * BUCKET


@pytest.mark.parametrize("state_dtype", [None, torch.int8])
def test_a_captured_training_step_replays_as_the_plain_loop(rule, state_dtype):
    data = batches(6, device="cuda")
    rates = [1.0, 0.9, 0.8, 0.7, 0.6, 0.5]
    twin = network("cuda")
    plain = rule(twin.parameters(), warmup_steps=3, state_dtype=state_dtype)
    for batch, rate in zip(data, rates, strict=True):
        plain.param_groups[0]["lr"] = rate
        train(twin, plain, [batch])

    model, lr = network("cuda"), torch.ones((), dtype=torch.float64, device="cuda")
    static, stream, graph = [t.clone() for t in data[0]], torch.cuda.Stream(), torch.cuda.CUDAGraph()
    optimizer = rule(model.parameters(), lr, warmup_steps=3, state_dtype=state_dtype)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train(model, optimizer, data[:1])
    torch.cuda.synchronize()
    optimizer.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        loss = loss_of(model, static)
        loss.backward()
        optimizer.step(loss=loss)
    for batch, rate in zip(data[1:], rates[1:], strict=True):
        torch._foreach_copy_(static, batch)
        lr.fill_(rate)
        graph.replay()
    torch.testing.assert_close(weights(model), weights(twin))
    assert stats(optimizer)["step"] == 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_chunks_match_the_reference_and_repeat_exactly(rule, dtype):
    results = []
    for _ in range(2):
        torch.manual_seed(0)
        params = parameters((3_000_017,), (1000, 999), (5,), dtype=dtype, device="cuda")
        optimizer, reference = with_reference(rule, params, warmup_steps=0)
        for loss in (9000.0, 8000.0):
            give_gradients(params)
            step_both(optimizer, reference, loss)
        assert_follows(optimizer, reference, 2)
        results.append(torch.cat([p.flatten() for p in params]))
    assert torch.equal(*results)


def test_losses_of_any_type_and_address_reach_the_kernel_that_was_compiled_for_them():
    params = parameters((9,), device="cuda")
    optimizer = SPS(params)
    give_gradients(params)
    for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.float32):
        for loss in torch.tensor([4.0, 3.0, 2.0], dtype=dtype, device="cuda"):
            optimizer.step(loss=loss)
            assert stats(optimizer)["loss"] == float(loss)


def test_a_tensor_past_two_to_the_31_elements():
    size = 2**31 + 4099
    if torch.cuda.mem_get_info()[0] < 10 * size:
        pytest.skip("needs 20 GiB of free memory")
    p = nn.Parameter(torch.zeros(size, dtype=torch.bfloat16, device="cuda"))
    p.grad = torch.zeros_like(p)
    marked = torch.tensor([0, 2**31 - 1, 2**31, 2**31 + 2000, size - 1], device="cuda")
    p.grad[marked] = 2.0
    SPS([p], safeguard=False).step(loss=10.0)
    assert (p[marked] == -1).all()
    assert sum(int(part.count_nonzero()) for part in p.detach().split(2**27)) == 5


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_no_temporary_has_the_size_of_a_parameter(backend):
    p = nn.Parameter(torch.randn(2**28, device="cuda"))
    p.grad = torch.randn_like(p)
    optimizer = SPSAdam([p], backend=backend)
    optimizer.step(loss=1.0)
    torch.cuda.reset_peak_memory_stats()
    optimizer.step(loss=1.0)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < p.nbytes / 4


@pytest.mark.parametrize("first", ["cpu", "cuda"])
def test_a_model_that_is_partly_on_the_cpu(first):
    params = [*parameters((300,), device=first), *parameters((50,)), *parameters((70,), device="cuda")]
    optimizer, reference = with_reference(SPSAdam, params, warmup_steps=0)
    for loss in (3.0, 2.0):
        give_gradients(params)
        step_both(optimizer, reference, loss)
    assert_follows(optimizer, reference)


def test_nccl_carries_the_sums_of_a_card_and_of_an_offloaded_step():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for device in ("cuda", "cpu"):
            values = torch.tensor([1.5, 1e300], dtype=torch.float64, device=device)
            Ranks.of(None).add_up(values)
            assert values.tolist() == [1.5, 1e300]
    finally:
        dist.destroy_process_group()
