#!/usr/bin/env bash
# One task of the array that submit.sh starts. Its arguments are those of `featcache build`.
#SBATCH --job-name=featcache-build
#SBATCH --output=featcache-%A_%a.log
#SBATCH --open-mode=append
#SBATCH --nodes=1
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
set -u
unset NODE_RANK

featcache build "$@" &
build=$!

# On TERM the build commits its finished samples and exits. Slurm sends TERM when it pre-empts a task, and requeues
# the task itself. Shortly before the time limit it sends USR1, and then the requeue is ours to ask for.
out_of_time=''
trap 'kill $build 2>/dev/null' TERM
trap 'out_of_time=yes; kill $build 2>/dev/null' USR1

while kill -0 $build 2>/dev/null; do
    wait $build # a signal cuts this short
done
wait $build
status=$?

# The count ends the loop of a task that never gets anywhere within its time.
if [[ $out_of_time && $status == 143 && ${SLURM_RESTART_COUNT:-0} -lt 50 ]]; then
    # Not SLURM_JOB_ID: the last task has the array's own id, which would requeue every task.
    scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
fi
exit $status
