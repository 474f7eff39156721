import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sps_triton.matrices import schedule
from sps_triton.matrices.roles import Stack

LLAMA = [Stack(1, 4096, 4096)] * 128 + [Stack(1, 11008, 4096)] * 64 + [Stack(1, 4096, 11008)] * 32


def evenly(stacks, ranks):
    """As FSDP2 and ZeRO 3 cut."""
    sizes = [(math.prod(stack), -(-math.prod(stack) // ranks)) for stack in stacks]
    return [[max(0, min(part, size - rank * part)) for rank in range(ranks)] for size, part in sizes]


def end_to_end(stacks, ranks):
    """As ZeRO 1 and 2 cut."""
    part, start, held = -(-sum(map(math.prod, stacks)) // ranks), 0, []
    for size in map(math.prod, stacks):
        held.append([max(0, min(start + size, part * (r + 1)) - max(start, part * r)) for r in range(ranks)])
        start += size
    return held


def jobs_of(rounds):
    return [job for each in rounds for leg in each.legs for job in leg.jobs]


@pytest.mark.parametrize(
    ("cut", "ranks", "copies"), [(evenly, 8, 1), (end_to_end, 8, 1), (evenly, 1, 16), (evenly, 8, 4)]
)
def test_each_of_n_ranks_does_an_nth_of_the_work_in_bounded_memory(cut, ranks, copies):
    rounds = schedule.schedule(LLAMA, cut(LLAMA, ranks), copies)
    slowest = 0
    for each in rounds:
        loads = Counter()
        for job in jobs_of([each]):
            loads[job.owner] += job.cost
        slowest += max(loads.values())  # the ranks wait for one another in each round
        for bucket in (each, *each.legs):
            assert max(bucket.load.values()) <= max(schedule.BUCKET, 11008 * 4096)
    assert slowest <= 1.15 * sum(job.cost for job in jobs_of(rounds)) / (ranks * copies)


def test_experts_that_are_whole_on_a_rank_stay_there():
    stacks = [Stack(64, 768, 2048)] * 3
    assert all(
        list(job.spans) == [job.owner] for job in jobs_of(schedule.schedule(stacks, evenly(stacks, 8), 1))
    )


@given(
    st.lists(
        st.builds(Stack, st.integers(1, 3), st.integers(2, 5), st.integers(2, 5), st.just(1)),
        min_size=1,
        max_size=6,
    ),
    st.sampled_from([evenly, end_to_end]),
    st.integers(1, 5),
    st.integers(1, 2),
)
def test_each_element_is_in_one_job_and_has_one_place_at_its_owner(stacks, cut, ranks, copies):
    held = cut(stacks, ranks)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, "BUCKET", 30)
        rounds = schedule.schedule(stacks, held, copies)
    taken = Counter()
    for each in rounds:
        filled = Counter()
        for job in jobs_of([each]):
            for rank, (start, box) in job.spans.items():
                taken.update((job.tensor, rank, start + i) for i in range(box.length))
                filled.update((job.owner, job.offset + box.offset + i) for i in range(box.length))
        assert filled == Counter((owner, i) for owner, size in each.load.items() for i in range(size))
    everything = (
        (t, r, i) for t, sizes in enumerate(held) for r, size in enumerate(sizes) for i in range(size)
    )
    assert taken == Counter(everything)
