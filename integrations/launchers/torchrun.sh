#!/usr/bin/env bash
# Starts one node's ranks with torchrun. Run it on every node, or give it to slurm.sbatch.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

read_options "$@"
settle_shape
prepare_node
escape_for_torchrun

# Without the --, torchrun takes a script's --log for an abbreviation of its own options.
exec "$PYTHON" -m torch.distributed.run \
    --nnodes "$nodes" --node-rank "$node_rank" --nproc-per-node "$processes" \
    --master-addr "$address" --master-port "$port" \
    --module -- sps_triton.run "${script[@]}"
