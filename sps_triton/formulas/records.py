"""The three float64 buffers that the stages of a step hand to one another, as runs of named numbers.

settings    `Settings`, and a `Group` for each parameter group: the host writes them
sums        `Partial`, `Batches` and `Replicas`: all that ranks exchange
tracker     `Move`, `Run` and the rule's state: the scalar stage writes them
"""

from typing import NamedTuple

from .primitives import Buffer, Value, load


class Settings(NamedTuple):
    target: Value  # the constructor's number
    warmup_steps: Value  # negative for the rule's own ramp
    max_step: Value
    top_lr: Value  # the largest `lr` of any group
    least_lr: Value  # the smallest above zero
    grad_scale: Value  # the loss scale that the gradients carry; NaN if the scaler saw an overflow
    loss_share: Value  # the weight of this rank's losses in the global loss
    own_targets: Value  # 1 if each loss of the window came with a target
    nan_skips: Value  # 1 if a NaN loss asks for a skip; 0 if it is that of a micro-batch with no labels


class Group(NamedTuple):
    lr: Value = 0.0
    weight_decay: Value = 0.0
    momentum: Value = 0.0
    plain_mean: Value = 0.0  # 1 for momentum="average"
    beta2: Value = 0.0
    log_beta2: Value = 0.0
    eps: Value = 0.0
    nesterov: Value = 0.0  # the momentum of Muon's matrices


class Partial(NamedTuple):
    """The reduce writes one for each chunk."""

    norm: Value  # N, each group weighted by its share of the largest `lr`
    inner: Value  # Σ g·d
    squares: Value  # Σ g²
    weights: Value  # how many are trained


class Batches(NamedTuple):
    """Sums over the micro-batches, weighted as their losses are."""

    loss: Value
    target: Value
    total: Value  # of 1
    labelled: Value  # of 1 for those whose loss is a number
    untargeted: Value  # of 1 for those of the labelled that came without a target


class Replicas(NamedTuple):
    """Zero, except while the tensors that are taken to be replicas are being checked."""

    squares: Value  # their Σ g²
    squared: Value  # its square


class Move(NamedTuple):
    """What the update is to do. It does not outlive the step."""

    skip_run: Value  # skipped steps in a row: the update runs if this is 0
    size: Value  # η / lr
    unit: Value  # the size of one element of the direction, which puts the weight decay on AdamW's scale
    clip: Value  # multiplies the gradient
    pull: Value  # α, with the momentum as the share of a step that waits in d; 0 for the published averaging


class Run(NamedTuple):
    """The counts of a run and the figures of its last accepted step. Checkpoints hold them by name."""

    skipped: Value
    step: Value
    zero_run: Value  # steps of size zero in a row
    lr: Value
    peak_lr: Value
    loss: Value
    target: Value
    grad_norm: Value
    step_size: Value
    bound: Value  # the index of what set the step, among the rule's `bounds`; -1 for `max_step`


SETTINGS_WIDTH, GROUP_WIDTH = len(Settings._fields), len(Group._fields)
PARTIAL_WIDTH, BATCHES_WIDTH = len(Partial._fields), len(Batches._fields)
FIRST_REPLICA = PARTIAL_WIDTH + BATCHES_WIDTH
SUMS_WIDTH = FIRST_REPLICA + len(Replicas._fields)
MOVE_WIDTH, RUN_WIDTH = len(Move._fields), len(Run._fields)
FIRST_STATE = MOVE_WIDTH + RUN_WIDTH


def read_settings(settings: Buffer) -> Settings:
    return Settings(*load(settings, 0, SETTINGS_WIDTH))


def read_move(tracker: Buffer) -> Move:
    return Move(*load(tracker, 0, MOVE_WIDTH))


def read_run(tracker: Buffer) -> Run:
    return Run(*load(tracker, MOVE_WIDTH, RUN_WIDTH))


def read_group(settings: Buffer, group: Value) -> Group:
    return Group(*load(settings, SETTINGS_WIDTH + group * GROUP_WIDTH, GROUP_WIDTH))
