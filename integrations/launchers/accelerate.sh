#!/usr/bin/env bash
# Starts one node's ranks with `accelerate launch`. Run it on every node, or give it to slurm.sbatch.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
# shellcheck source-path=SCRIPTDIR
source "$here/common.sh"

own_option=--config-file
own_help="  --config-file FILE  Accelerate's config; its machines and ports are ignored (default: ../accelerate/ddp.yaml)"
read_options "$@"
config=${own_value:-$here/../accelerate/ddp.yaml}
[[ -f $config ]] || fail "there is no config file '$config'."
settle_shape

# These types go through torchrun. With any other, each node starts one process that trains alone.
if grep -Eq '^[^#]*distributed_type"?:[[:space:]]*.?(MULTI_[^C]|FSDP|DEEPSPEED|MEGATRON_LM)' "$config"; then
    escape_for_torchrun
elif ((nodes * processes > 1)); then
    fail "$config would not join $((nodes * processes)) ranks: set distributed_type to MULTI_GPU, FSDP or DEEPSPEED."
fi
prepare_node

exec "$PYTHON" -m accelerate.commands.launch --config_file "$config" \
    --num_machines "$nodes" --machine_rank "$node_rank" --num_processes $((nodes * processes)) \
    --main_process_ip "$address" --main_process_port "$port" \
    --rdzv_backend static --deepspeed_multinode_launcher standard \
    --module -- sps_triton.run "${script[@]}"
