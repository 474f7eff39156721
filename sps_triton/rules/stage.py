"""The scalar stage that every rule runs in: from the global sums to the tracker, in float64."""

from ..formulas.primitives import Buffer, Formula, Value, load, sqrt, store, where
from ..formulas.records import (
    BATCHES_WIDTH,
    FIRST_STATE,
    MOVE_WIDTH,
    PARTIAL_WIDTH,
    Batches,
    Move,
    Partial,
    Run,
    read_move,
    read_run,
    read_settings,
)
from ..formulas.scalars import finite, maximum, minimum, ratio
from .rule import Step

# The update multiplies in fp32, so a step size past its range counts as not finite.
LARGEST_STEP = 3.0e38
# No schedule divides `lr` by this much in one step. A rate that falls so far was meant for another optimizer.
CLIFF = 100.0


def add_losses(sums: Buffer, losses: Buffer, targets: Buffer, count: Value, settings: Buffer) -> None:
    """Write this rank's share of the window's losses and targets."""
    given = read_settings(settings)
    share, own = given.loss_share, given.own_targets != 0
    loss = share * 0.0
    target = share * 0.0
    labelled = share * 0.0
    i = 0
    while i < count:
        f = load(losses, i, 1)[0]
        # A micro-batch with no labels has a NaN loss and a gradient of zero.
        counts = (f == f) | (given.nan_skips != 0)
        loss += where(counts, f, 0.0)
        target += where(counts & own, load(targets, i, 1)[0], 0.0)
        labelled += where(counts, share, 0.0)
        i += 1
    batches = Batches(share * loss, share * target, share * count, labelled, where(own, 0.0, labelled))
    store(sums, PARTIAL_WIDTH, batches, True)


def decide(
    sums: Buffer, settings: Buffer, tracker: Buffer, choose: Formula, width: Value, normalised: Value
) -> None:
    """Advance the tracker and leave the `Move` in it, or only count the step if it is not finite.

    `choose` is the rule's function, and `width` the length of its state.
    """
    total = Partial(*load(sums, 0, PARTIAL_WIDTH))
    batches = Batches(*load(sums, PARTIAL_WIDTH, BATCHES_WIDTH))
    given, run, skip_run = read_settings(settings), read_run(tracker), read_move(tracker).skip_run
    t, lr = run.step + 1, given.top_lr
    peak_lr = where((lr > 0) & (lr * CLIFF < run.lr), lr, maximum(run.peak_lr, lr))
    step = Step(
        t=t,
        loss=batches.loss,
        last_loss=run.loss,
        target=batches.target + ratio(batches.untargeted, batches.total) * given.target,
        norm=total.norm,
        inner=total.inner,
        grad_norm=sqrt(total.squares),
        weights=total.weights,
        normalised=normalised,
        spread=maximum(minimum(peak_lr, ratio(lr, given.least_lr)), 1.0),
    )
    choice, state = choose(step, load(tracker, FIRST_STATE, width))

    ramp = where(given.warmup_steps < 0, choice.ramp, t / maximum(t, given.warmup_steps))
    size = ramp * minimum(choice.size, given.max_step)
    accepted = (batches.labelled > 0) & finite(
        step.loss - step.target + step.norm + step.inner + total.squares
    )
    accepted = accepted & (lr * size / LARGEST_STEP < 1)

    after = Run(
        skipped=run.skipped,
        step=t,
        zero_run=where((lr * size > 0) & (step.norm > 0), 0.0, run.zero_run + 1),
        lr=lr,
        peak_lr=peak_lr,
        loss=step.loss,
        target=step.target,
        grad_norm=step.grad_norm,
        step_size=lr * size,
        bound=where(given.max_step < choice.size, -1.0, choice.bound),
    )
    store(tracker, MOVE_WIDTH, after, accepted)
    store(tracker, MOVE_WIDTH, (run.skipped + where(accepted, 0.0, 1.0),), True)
    store(tracker, FIRST_STATE, state, accepted)
    move = Move(where(accepted, 0.0, skip_run + 1), size, choice.unit, choice.clip, choice.pull)
    store(tracker, 0, move, True)
