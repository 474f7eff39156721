#!/usr/bin/env bash
# Starts ranks with DeepSpeed's launcher. With --hostfile alone it starts every node, through ssh.
# Otherwise it starts one node: run it on each, or give it to slurm.sbatch.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source-path=SCRIPTDIR
source "$here/common.sh"
# shellcheck source-path=SCRIPTDIR
source "$here/ssh.sh"

hosts=() slots=()

read_hostfile() {
    local line number=0
    local entry='^[[:space:]]*([[:alnum:]_][[:alnum:]_.:@-]*)[[:space:]]+slots=([1-9][0-9]{0,3})[[:space:]]*$'
    [[ -f $1 ]] || fail "there is no hostfile '$1'."
    while IFS= read -r line || [[ -n $line ]]; do
        number=$((number + 1))
        line=${line#$'\xef\xbb\xbf'}
        line=${line%%#*}
        [[ $line == *[![:space:]]* ]] || continue
        [[ $line =~ $entry ]] || fail "line $number of $1 is '$line': write 'HOST slots=N', as UTF-8."
        [[ " ${hosts[*]:-} " != *" ${BASH_REMATCH[1]} "* ]] || fail "$1 names ${BASH_REMATCH[1]} twice."
        hosts+=("${BASH_REMATCH[1]}") slots+=("${BASH_REMATCH[2]}")
    done < <(sed 's/\r$//; s/\r/\n/g' <"$1")
    ((${#hosts[@]})) || fail "$1 names no host: write 'HOST slots=N' on a line for each."
}

# Each node's devices, as DeepSpeed's launcher takes them. It sets CUDA_VISIBLE_DEVICES to its own node's, so
# numbering them from 0, as `deepspeed --hostfile` does, would take GPUs that the scheduler gave to another job.
world_info() {
    local node devices visible=() entries=()
    IFS=, read -ra visible <<<"${CUDA_VISIBLE_DEVICES:-}"
    ((${#visible[@]} == 0 || ${#visible[@]} >= processes)) ||
        fail "$processes processes need more GPUs than CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES has."
    for ((node = 0; node < nodes; node++)); do
        devices=$(seq -s , 0 $((${slots[node]:-$processes} - 1)))
        if ((node == node_rank && ${#visible[@]})); then
            devices=$(printf '"%s",' "${visible[@]:0:processes}")
        fi
        entries+=("\"$node\": [${devices%,}]")
    done
    (IFS=, && printf '{%s}' "${entries[*]}") | base64 | tr -d '\n' | tr '+/' '-_'
}

own_option=--hostfile
own_help="  --hostfile FILE     a line 'HOST slots=N' for each node; without --node-rank, all are started through ssh"
read_options "$@"
if [[ -n ${own_value:-} ]]; then
    [[ -z $nodes$processes ]] || fail "the hostfile gives the nodes and processes: drop --nodes and --processes."
    read_hostfile "$own_value"
    nodes=${#hosts[@]} address=${address:-${hosts[0]#*@}}
    if [[ -z $node_rank && ${SLURM_STEP_NUM_NODES:-1} == 1 ]]; then
        on_every_host "$here/deepspeed.sh" "$@"
        exit
    fi
    processes=${slots[0]}
fi
settle_shape
processes=${slots[node_rank]:-$processes}
world=$(world_info)
prepare_node

# This is what `deepspeed` runs on each node. The -- keeps it from reading the script's options as its own.
exec "$PYTHON" -u -m deepspeed.launcher.launch \
    --world_info "$world" --node_rank "$node_rank" --master_addr "$address" --master_port "$port" \
    --module -- sps_triton.run "${script[@]}"
