"""Where each number stands in the float64 buffers that the three stages hand to one another."""

# The settings, which the host writes: these, then one row for each parameter group.
(
    TARGET,  # the constructor's number
    SAFEGUARD,
    WARMUP_STEPS,
    MAX_STEP,
    SCALED_DECAY,  # 1 for the rules without a second moment, whose weight decay needs the gradient's scale
    TOP_LR,  # the largest `lr` of any group
    GRAD_SCALE,  # the loss scale that the gradients carry; NaN if the scaler saw an overflow
    LOSS_SHARE,  # the weight of this rank's losses in the global loss
    OWN_TARGETS,  # 1 if each loss of the window came with a target
    SLACK,  # FUVAL's δ; 0 for the other rules
    DAMPING,  # its δ/λ
    FIRST_GROUP,
) = range(12)

LR, WEIGHT_DECAY, MOMENTUM, AVERAGING, BETA2, LOG_BETA2, EPS, GROUP_WIDTH = range(8)

# The sums: all that ranks exchange. The first four come from the reduce, as one row for each chunk.
(
    NORM,  # Σ g²/D, each group weighted by its share of the largest `lr`
    INNER,  # Σ g·d
    SQUARES,  # Σ g²
    WEIGHTS,  # the number of trained weights
    LOSS_SUM,
    TARGET_SUM,
    BATCHES,  # micro-batches, weighted as their losses are
    LABELLED,  # those whose loss is a number
    UNTARGETED,  # those of the labelled that came without a target
    REPLICA_SUM,  # Σ g² of the tensors that are taken to be replicas, while that is being checked
    REPLICA_SQUARES,  # its square
    SUMS_WIDTH,
) = range(12)
PARTIAL_WIDTH = LOSS_SUM
