#!/usr/bin/env bash
#SBATCH --job-name=sps-triton
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# Runs a launcher on each node. Ten minutes before the time limit the script saves, and the job is requeued.
#
#   sbatch --nodes 4 --gpus-per-node 8 --cpus-per-task 64 --time 24:00:00 slurm.sbatch torchrun.sh train.py ...
#
# The launcher is an argument because Slurm runs a copy of this file, away from its neighbours.
set -euo pipefail

if [[ -z ${SLURM_JOB_ID:-} || ! -f ${1:-} ]]; then
    echo "usage: sbatch [options] slurm.sbatch PATH/TO/(torchrun|accelerate|deepspeed).sh SCRIPT [ARGUMENT ...]" >&2
    exit 2
fi

# sps_triton.requeue has the same names.
export SPS_JOB_FOLDER=$PWD/.sps-triton-job-$SLURM_JOB_ID
time_is_up=$SPS_JOB_FOLDER/time-is-up
unfinished=$SPS_JOB_FOLDER/unfinished

# Job ids come round again, and a script may have kept its checkpoints in the older job's folder.
if [[ ${SLURM_RESTART_COUNT:-0} == 0 && -e $SPS_JOB_FOLDER ]]; then
    mv "$SPS_JOB_FOLDER" "$SPS_JOB_FOLDER.before-$(date +%s)"
fi
mkdir -p "$SPS_JOB_FOLDER"
rm -f "$time_is_up" "$unfinished"

# In a short job the signal comes at the start, and each start would take one step. Such a job trains for half
# its time. Slurm may send the signal a minute early, hence the 660.
# shellcheck disable=SC2329 # the trap calls it
ask_to_save() {
    local elapsed=$1 end left
    end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e) || true
    if [[ $end =~ ^[0-9]+$ ]] && left=$((end - $(date +%s))) && ((elapsed < left && left <= 660)); then
        sleep $(((left - elapsed) / 2))
    fi
    echo "slurm.sbatch: the time limit is near, so the script is asked to save." >&2
    touch "$time_is_up"
}
trap 'ask_to_save "$SECONDS" &' USR1

# Some versions of srun do not inherit the job's CPUs for each task.
srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --kill-on-bad-exit=1 \
    ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} bash "$@" &
step=$!

# A trap runs only while the shell waits for a background command, and cuts that wait short.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
status=0
wait "$step" || status=$?

if [[ -e $unfinished ]]; then
    echo "slurm.sbatch: the script has saved, so job $SLURM_JOB_ID is requeued." >&2
    exec scontrol requeue "$SLURM_JOB_ID"
fi
# After a failure the folder stays, so that `scontrol requeue` or a requeue by Slurm itself can resume.
if ((status == 0)); then
    rm -f "$time_is_up" "$SPS_JOB_FOLDER"/checkpoint-of-train-*
    rmdir "$SPS_JOB_FOLDER" 2>/dev/null || echo "slurm.sbatch: the script left files in $SPS_JOB_FOLDER." >&2
fi
exit "$status"
