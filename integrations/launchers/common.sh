# shellcheck shell=bash
# What the launchers share: their options, the job's shape, and a node's environment.

PYTHON=${PYTHON:-python3}
nodes='' node_rank='' processes='' address=${MASTER_ADDR:-} port=${MASTER_PORT:-}
# The script, its arguments, and before them any options of sps_triton.run.
script=()

fail() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
    exit 2
}

usage() {
    cat <<END
usage: ${0##*/} [options] [--optimizer NAME [--optimizer-params JSON]] SCRIPT [ARGUMENT ...]

  --nodes N           the number of nodes (default: Slurm's, or 1)
  --node-rank I       this node's place, from 0 (default: Slurm's)
  --processes N       ranks on each node (default: one for each GPU)
  --address HOST      where the others reach node 0 (default: \$MASTER_ADDR, or Slurm's first node)
  --port N            a free port there (default: \$MASTER_PORT, one made from Slurm's job id, or 29500)
${own_help:-}
END
}

# Sets the variable of each option. A launcher names one more in `own_option`, and finds it in `own_value`.
read_options() {
    local name value
    while (($#)); do
        name=${1%%=*}
        name=${name//_/-}
        case $name in
        -h | --help) usage && exit ;;
        --nodes | --node-rank | --processes | --address | --port | "${own_option:---nodes}") ;;
        --optimizer | --optimizer-params) ;;
        -m | [!-]*) break ;;
        *) fail "there is no option $1: see --help. The script's own arguments go after its name." ;;
        esac
        if [[ $1 == *=* ]]; then value=${1#*=}; else value=${2:-} && shift; fi
        [[ -n $value ]] || fail "$name needs a value."
        shift
        # shellcheck disable=SC2034 # the launcher reads own_value
        case $name in
        --nodes) nodes=$value ;;
        --node-rank) node_rank=$value ;;
        --processes) processes=$value ;;
        --address) address=$value ;;
        --port) port=$value ;;
        --optimizer*) script+=("$name=$value") ;;
        *) own_value=$value ;;
        esac
    done
    (($#)) || fail "name the script to run: see --help."
    [[ $1 == -m || -f $1 ]] || fail "there is no script '$1' in $PWD."
    script+=("$@")
}

require_number() {
    local name=$1 value=$2 least=$3 most=$4
    if ! [[ $value =~ ^(0|[1-9][0-9]{0,8})$ ]] || ((value < least || value > most)); then
        fail "$name is '$value': it must be a whole number from $least to $most."
    fi
}

# A node's name in Slurm need not be a name that the network knows.
first_slurm_address() {
    local names description
    names=$(scontrol show hostnames "$SLURM_STEP_NODELIST") || return
    description=$(scontrol --oneliner show node "${names%%$'\n'*}") || return
    [[ $description =~ NodeAddr=([^[:space:]]+) ]] && printf '%s' "${BASH_REMATCH[1]}"
}

ask_slurm() {
    if [[ -n ${SLURM_STEP_NUM_NODES:-} && ${nodes:-$SLURM_STEP_NUM_NODES} == "$SLURM_STEP_NUM_NODES" ]]; then
        [[ ${SLURM_STEP_NUM_TASKS:-} == "$SLURM_STEP_NUM_NODES" ]] ||
            fail "it starts a node's ranks itself, so it must run once on each: use srun --ntasks-per-node=1."
        nodes=$SLURM_STEP_NUM_NODES
        node_rank=${node_rank:-$SLURM_NODEID}
        address=${address:-$(first_slurm_address)} || fail "scontrol does not name the first node: give --address."
    elif [[ -z $nodes ]] && ((${SLURM_JOB_NUM_NODES:-1} > 1)); then
        fail "the job has $SLURM_JOB_NUM_NODES nodes, and this would use one: start it with srun, or give --nodes."
    fi
    # Jobs that share a node get different ports, below those that the kernel hands out.
    port=${port:-$((20000 + SLURM_JOB_ID % 10000))}
}

count_gpus() {
    "$PYTHON" -c 'import torch; print(max(1, torch.accelerator.device_count()))'
}

# Fills in what the options left open.
settle_shape() {
    [[ -z ${SLURM_JOB_ID:-} ]] || ask_slurm
    nodes=${nodes:-1} port=${port:-29500}
    require_number --nodes "$nodes" 1 1000000
    if ((nodes == 1)); then
        node_rank=${node_rank:-0} address=${address:-127.0.0.1}
    fi
    [[ -n $node_rank && -n $address ]] || fail "a job on $nodes nodes needs --node-rank and --address on each."
    require_number --node-rank "$node_rank" 0 $((nodes - 1))
    require_number --port "$port" 1 65535
    processes=${processes:-$(count_gpus)} ||
        fail "$PYTHON cannot import torch: activate the environment, or set PYTHON to its interpreter."
    require_number --processes "$processes" 1 1000000
}

prepare_node() {
    # The default caches are under the home folder, where the nodes of a job race for the same files.
    local cache=${SLURM_TMPDIR:-/tmp}/sps-triton-$UID
    if [[ -z ${TRITON_CACHE_DIR:-} || -z ${NUMBA_CACHE_DIR:-} ]]; then
        (umask 077 && mkdir -p "$cache")
        # Compiled code is loaded from it.
        [[ -O $cache && ! -L $cache ]] ||
            fail "$cache is not a folder of yours: set TRITON_CACHE_DIR and NUMBA_CACHE_DIR to a local disk."
    fi
    export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$cache/triton}
    export NUMBA_CACHE_DIR=${NUMBA_CACHE_DIR:-$cache/numba}
    # With no route out, each look at the Hub would wait for its time-out.
    export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}
    # An offloaded step runs on the CPU. torchrun and Accelerate would give each rank one thread, DeepSpeed all.
    local cores=${SLURM_CPUS_PER_TASK:-$(nproc)}
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > processes ? cores / processes : 1))}
    printf '%s: node %s of %s, %s processes, first node at %s:%s, OMP_NUM_THREADS=%s, HF_HUB_OFFLINE=%s\n' \
        "${0##*/}" "$node_rank" "$nodes" "$processes" "$address" "$port" "$OMP_NUM_THREADS" "$HF_HUB_OFFLINE" >&2
}

# torchrun reads each argument as a template, in which $$ stands for $.
escape_for_torchrun() {
    local twice='$$'
    script=("${script[@]//\$/$twice}")
}
