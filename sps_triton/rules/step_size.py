"""The scalar stage: from the global sums to the step size, in float64."""

from .primitives import Buffer, Value, load, sqrt, store, where
from .scalars import finite, magnitude, maximum, minimum, ratio
from .slots import (
    BATCHES,
    DAMPING,
    INNER,
    LABELLED,
    LOSS_SHARE,
    LOSS_SUM,
    MAX_STEP,
    NORM,
    OWN_TARGETS,
    SAFEGUARD,
    SCALED_DECAY,
    SLACK,
    SQUARES,
    TARGET,
    TARGET_SUM,
    TOP_LR,
    UNTARGETED,
    WARMUP_STEPS,
    WEIGHTS,
)

# The tracker: the scalars that outlive a step. Checkpoints hold those before STORED, in this order.
(
    STEP,  # accepted steps
    SKIPPED,
    ZERO_RUN,  # steps of size zero in a row
    PEAK_LR,
    LAST_LOSS,
    LAST_TARGET,
    LAST_GRAD_NORM,
    LAST_STEP_SIZE,
    MEAN_NORM,  # N̄
    NOW,  # a recent mean of the gap
    OLD,  # a longer one
    LEVEL,  # a recent mean of the loss
    SKIP_RUN,  # skipped steps in a row; the update runs when this is 0
    BASE_STEP,  # η / lr
    DECAY_SCALE,
    TARGET_CHANGE,  # what FUVAL adds to the target of each sample in the batch
    TRACKER_WIDTH,
) = range(17)
STORED = SKIP_RUN

# The update multiplies in fp32, so a step size past its range counts as not finite.
LARGEST_STEP = 3.0e38


def add_losses(sums: Buffer, losses: Buffer, targets: Buffer, count: Value, settings: Buffer) -> None:
    """Write this rank's share of the window's loss and target."""
    share = load(settings, LOSS_SHARE)
    own = load(settings, OWN_TARGETS) != 0
    loss = share * 0.0
    target = share * 0.0
    labelled = share * 0.0
    i = 0
    while i < count:
        f = load(losses, i)
        # A micro-batch with no labels has a NaN loss and a finite gradient.
        loss += where(f == f, f, 0.0)
        target += where((f == f) & own, load(targets, i), 0.0)
        labelled += where(f == f, share, 0.0)
        i += 1
    store(sums, LOSS_SUM, share * loss)
    store(sums, TARGET_SUM, share * target)
    store(sums, BATCHES, share * count)
    store(sums, LABELLED, labelled)
    store(sums, UNTARGETED, where(own, 0.0, labelled))


def clamp_outlier(value: Value, centre: Value, scale: Value) -> Value:
    clamped = minimum(maximum(value, centre - 10 * scale), centre + 10 * scale)
    return where(scale > 0, clamped, value)


def track(f: Value, gap: Value, t: Value, now: Value, old: Value, level: Value) -> Value:
    """Estimate how much of the gap is within reach, from how fast it has been falling."""
    scale = maximum(magnitude(level), now)
    gap = clamp_outlier(gap, now, scale)
    f = clamp_outlier(f, level, scale)

    now = now + 16 / (t + 15) * (gap - now)
    old = old + 2 / (t + 1) * (gap - old)
    level = level + 16 / (t + 15) * (f - level)

    scale = maximum(magnitude(level), now)
    reach = minimum(0.4 * scale, maximum(6 * (old - now), 0.4 * sqrt(16 / t) * scale))
    excess = reach + ratio(reach, maximum(now, reach)) * (gap - now)
    return excess, now, old, level


def keep(tracker: Buffer, slot: Value, accepted: Value, value: Value) -> None:
    store(tracker, slot, where(accepted, value, load(tracker, slot)))


def decide(sums: Buffer, settings: Buffer, tracker: Buffer) -> None:
    """Advance the tracker and leave the step size in it, or only count the step if it is not finite."""
    t = load(tracker, STEP) + 1
    f = load(sums, LOSS_SUM)
    untargeted = ratio(load(sums, UNTARGETED), load(sums, BATCHES))
    target = load(sums, TARGET_SUM) + untargeted * load(settings, TARGET)
    norm = load(sums, NORM)
    inner = load(sums, INNER)
    squares = load(sums, SQUARES)

    mean_norm = load(tracker, MEAN_NORM)
    mean_norm = mean_norm + (norm - mean_norm) / minimum(t, 20.0)
    excess, now, old, level = track(
        f, f - target, t, load(tracker, NOW), load(tracker, OLD), load(tracker, LEVEL)
    )

    safeguard = load(settings, SAFEGUARD) != 0
    slack = load(settings, SLACK)
    damping = load(settings, DAMPING)
    numerator = where(safeguard, excess, f - target + slack) + inner
    denominator = where(safeguard, maximum(norm, mean_norm), norm + damping)
    polyak = minimum(ratio(maximum(numerator, 0.0), denominator), load(settings, MAX_STEP))
    ramp = t / maximum(t, load(settings, WARMUP_STEPS))
    base_step = polyak * ramp
    top_lr = load(settings, TOP_LR)
    step_size = top_lr * base_step
    gradient_scale = sqrt(ratio(mean_norm, load(sums, WEIGHTS)))

    accepted = (load(sums, LABELLED) > 0) & finite(f - target + norm + inner + squares + numerator)
    accepted = accepted & (step_size < LARGEST_STEP)

    keep(tracker, STEP, accepted, t)
    keep(tracker, ZERO_RUN, accepted, where(step_size > 0, 0.0, load(tracker, ZERO_RUN) + 1))
    keep(tracker, PEAK_LR, accepted, maximum(load(tracker, PEAK_LR), top_lr))
    keep(tracker, LAST_LOSS, accepted, f)
    keep(tracker, LAST_TARGET, accepted, target)
    keep(tracker, LAST_GRAD_NORM, accepted, sqrt(squares))
    keep(tracker, LAST_STEP_SIZE, accepted, step_size)
    keep(tracker, MEAN_NORM, accepted, mean_norm)
    keep(tracker, NOW, accepted, now)
    keep(tracker, OLD, accepted, old)
    keep(tracker, LEVEL, accepted, level)
    store(tracker, SKIPPED, load(tracker, SKIPPED) + where(accepted, 0.0, 1.0))
    store(tracker, SKIP_RUN, where(accepted, 0.0, load(tracker, SKIP_RUN) + 1))
    store(tracker, BASE_STEP, base_step)
    store(tracker, TARGET_CHANGE, where(accepted, damping * step_size - slack * top_lr * ramp, 0.0))
    store(tracker, DECAY_SCALE, where(load(settings, SCALED_DECAY) != 0, gradient_scale, 1.0))
