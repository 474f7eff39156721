"""Every ZeRO stage gives the weights of one plain process."""

import pytest

from tests.adapters.deepspeed import runs
from tests.adapters.deepspeed.runs import Case, assert_matches, launch, one_process

STAGES = (0, 1, 2, 3)
CASES = {
    f"{rule}-zero{stage}-{precision}": Case(stage, rule, precision)
    for stage in STAGES
    for rule in ("SPS", "SPSIMA", "SPSAdam")
    for precision in ("fp32", "bf16")
}


@pytest.fixture(scope="module", params=[2, 3])
def results(request):
    return launch({name: (runs.run, case) for name, case in CASES.items()}, request.param)


@pytest.mark.parametrize("name", CASES)
def test_zero_matches_one_process(results, name):
    assert_matches(results[name], one_process(CASES[name]), CASES[name].precision)
