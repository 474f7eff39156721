"""The scalar work around each chunk of a pass, which all backends share."""

from ..formulas.primitives import Buffer, Formula, Value, cast, where
from ..formulas.records import read_group, read_move, read_run, read_settings
from ..formulas.scalars import ratio


def begin(
    settings: Buffer, tracker: Buffer, group: Value, prepare: Formula, real: Value, decided: Value
) -> Value:
    """What multiplies the gradient, the direction's coefficients, and `t`, before or after the decision."""
    move, t = read_move(tracker), read_run(tracker).step + (0 if decided else 1)
    factor = cast((move.clip if decided else 1.0) / read_settings(settings).grad_scale, real)
    return factor, prepare(read_group(settings, group), move, t, real), t


def weigh(
    norm: Value, inner: Value, squares: Value, size: Value, copies: Value, settings: Buffer, group: Value
) -> Value:
    """One chunk's `Partial`, such that the sum over all ranks counts each weight once."""
    share = ratio(read_group(settings, group).lr, read_settings(settings).top_lr)
    return share * norm / copies, inner / copies, squares / copies, where(share > 0, size / copies, 0.0)
