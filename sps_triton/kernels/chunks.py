"""The scalar work around each chunk of a pass, which all backends share."""

from ..formulas.primitives import Buffer, Value, cast, where
from ..formulas.records import read_group, read_move, read_run, read_settings
from ..formulas.scalars import ratio


def before_reduce(settings: Buffer, tracker: Buffer, group: Value, real: Value) -> Value:
    """What multiplies the gradient, and the group, the move and the `t` for a direction's `prepare`."""
    factor = cast(1 / read_settings(settings).grad_scale, real)
    return factor, read_group(settings, group), read_move(tracker), read_run(tracker).step + 1


def before_update(settings: Buffer, tracker: Buffer, group: Value, real: Value) -> Value:
    """The same, once the step has been decided."""
    move = read_move(tracker)
    factor = cast(move.clip / read_settings(settings).grad_scale, real)
    return factor, read_group(settings, group), move, read_run(tracker).step


def weigh(
    norm: Value, inner: Value, squares: Value, size: Value, copies: Value, settings: Buffer, group: Value
) -> Value:
    """One chunk's `Partial`, such that the sum over all ranks counts each weight once."""
    share = ratio(read_group(settings, group).lr, read_settings(settings).top_lr)
    return share * norm / copies, inner / copies, squares / copies, where(share > 0, size / copies, 0.0)
