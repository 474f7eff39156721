"""What is proved of the published rules on convex problems, checked on the shipped optimizers."""

from functools import cache, partial
from itertools import islice

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit

from benchmarks.quality import guarantees
from benchmarks.quality.linear import Linear
from sps_triton import FUVAL, SPS, SPSIMA, SPSAdam

pytestmark = pytest.mark.filterwarnings("ignore:.*steps of size zero")

published = partial(SPS, safeguard=False)
CASES = [(loss, noise) for loss in ("squared", "logistic", "absolute") for noise in (0.0, 1.0)]


@cache
def problem_of(loss, noise):
    """Without noise, one x minimises every sample's loss."""
    random = np.random.default_rng(0)
    a = random.normal(size=(40, 5)) * np.linspace(0.3, 1, 5)
    clean = a @ random.normal(size=5)
    noisy = clean + noise * random.normal(size=40)
    if loss != "logistic":
        return Linear(loss, a, noisy)
    return Linear(loss, a, (noisy > 0).astype(float), l2=0.05) if noise else Linear(loss, a, expit(clean))


@pytest.fixture(params=CASES, ids=lambda case: f"{case[0]}-{'noisy' if case[1] else 'interpolating'}")
def problem(request):
    return problem_of(*request.param)


def path(problem, make, steps, **how):
    return np.array([np.zeros(5), *(x for x, _ in islice(problem.iterates(make, seed=0, **how), steps))])


def test_the_solution_is_a_minimum(problem):
    nearby = problem.solution + 1e-4 * np.random.default_rng(1).normal(size=(200, 5))
    assert min(map(problem.excess, nearby)) > 0
    assert np.all(problem.infima <= problem.exact_targets + 1e-12)


@pytest.mark.parametrize("batch", [1, 4])
def test_sps_never_moves_away_from_the_solution(problem, batch):
    distances = np.linalg.norm(path(problem, published, 60, batch=batch) - problem.solution, axis=1)
    # A loss is known to 1e-16, and so a distance from a smooth minimum to about 1e-8.
    assert np.all(np.diff(distances)[distances[:-1] > 1e-6] <= 1e-12)
    assert distances[-1] < distances[0] / 2


def test_the_step_is_the_projection_onto_the_half_space(problem):
    x = np.zeros(5)
    for after, rows in islice(problem.iterates(published, seed=0, batch=2), 10):
        gap = (problem.losses(x, rows) - problem.exact_targets[rows]).mean()
        g = problem.gradient(x, rows)
        below_target = {"type": "ineq", "fun": lambda move, gap=gap, g=g: -(gap + g @ move)}
        nearest = minimize(lambda m: (m @ m, 2 * m), -g, jac=True, constraints=below_target, tol=1e-15)
        np.testing.assert_allclose(after, x + nearest.x, atol=1e-6)
        x = after


@pytest.mark.parametrize("safeguard", [False, True])
@pytest.mark.parametrize("rule", [SPS, SPSIMA, partial(SPSAdam, eps=1e-30)], ids=["SPS", "SPSIMA", "SPSAdam"])
def test_rescaling_the_loss_changes_nothing(problem, rule, safeguard):
    make = partial(rule, safeguard=safeguard)
    expected = path(problem, make, 25, batch=4)
    assert problem.excess(expected[-1]) < problem.excess(expected[0])
    # Powers of two, so that no rounding differs.
    for scale in (2.0**-20, 2.0**20):
        np.testing.assert_allclose(path(problem, make, 25, batch=4, scale=scale), expected, rtol=1e-12)


@pytest.mark.parametrize("method", ["polyak", "sps", "sps_ima", "sgd", "ima"])
def test_the_bound_holds_at_each_horizon(problem, method):
    if method == "ima" and problem.loss == "absolute":
        pytest.skip("constant-step IMA has a bound for smooth losses only")
    guarantee, horizons = getattr(guarantees, method)(problem), [3, 10, 30, 100, 400]
    horizons += [1500] * (method == "sps_ima" and problem.loss != "absolute")
    measured = guarantee.excess(problem, horizons, seeds=3 if guarantee.batch else 1)
    assert np.all(np.array(measured) <= [guarantee.bound(t) for t in horizons])
    # The longest horizon's bound is below the starting loss, so standing still would break it.
    assert guarantee.bound(horizons[-1]) < problem.excess(np.zeros(5))


def test_sps_max_settles_at_a_level_that_follows_the_noise():
    def level(problem):
        tail = path(problem, partial(published, max_step=0.5), 1000, targets=problem.infima)[600:]
        return np.mean([problem.excess(x) for x in tail])

    assert level(problem_of("squared", 0.0)) < 1e-9
    noisy = [problem_of("squared", noise) for noise in (0.01, 0.1, 1.0)]
    shares = [level(problem) / problem.loss_noise for problem in noisy]
    # Δ* spans four powers of ten.
    assert min(shares) > 0.1 and max(shares) < min(2 * min(shares), 1)


@pytest.mark.parametrize("loss", ["squared", "absolute"])
def test_fuval_needs_no_target_where_zero_is_wrong(loss):
    problem, draws = problem_of(loss, 1.0), np.random.default_rng(0)

    class Indexed(FUVAL):
        def step(self, loss, target):
            # The same draws as those of `iterates`.
            return super().step(loss=loss, index=draws.integers(40, size=1))

    learned = path(problem, partial(Indexed, num_samples=40, lr=0.1), 2000)
    zero = path(problem, published, 2000, targets=np.zeros(40))
    learned, zero = (problem.excess(iterates[1000:].mean(axis=0)) for iterates in (learned, zero))
    assert learned < zero / 3
