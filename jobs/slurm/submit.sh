#!/usr/bin/env bash
# Submits a build as a Slurm array, and an index job that runs when the array has ended.
#
#     jobs/slurm/submit.sh 8 --cpus-per-task=32 --mem=120G --time=4:00:00 -- av2 --inputs /data/av2 --out /data/cache
#
# The first word is the number of tasks. Options before the -- go to sbatch, and the words after it to
# `featcache build`, which must be on the PATH. It prints the index job's id, for a training job to depend on.
set -euo pipefail

usage() {
    echo "Usage: $0 TASKS [SBATCH OPTIONS] -- JOB --out CACHE [BUILD OPTIONS]" >&2
    exit 2
}

[[ ${1:-} =~ ^[1-9][0-9]*$ ]] || usage
tasks=$1
shift
sbatch=(sbatch --parsable)
while [[ $# -gt 0 && $1 != -- ]]; do
    sbatch+=("$1")
    shift
done
shift || usage

# `index` must find the same cache, and allow the same failures.
cache='' words=("$@") index=()
for i in "${!words[@]}"; do
    case ${words[i]} in
        --out) cache=${words[i + 1]:-} ;;
        --out=*) cache=${words[i]#*=} ;;
        --max-failures | --storage-options) index+=("${words[@]:i:2}") ;;
        --max-failures=* | --storage-options=*) index+=("${words[i]}") ;;
    esac
done
index+=("$cache")
[[ $cache ]] || usage
command -v featcache >/dev/null || { echo "featcache is not on the PATH. Activate its environment." >&2 && exit 2; }

here=$(dirname "$(readlink -f "$0")")
# With NUM_NODES, a task's id is its rank even if it is submitted again on its own.
array=$(NUM_NODES=$tasks "${sbatch[@]}" --array="0-$((tasks - 1))" "$here/build.sbatch" "$@")
# Not afterok: after a failure, that job would wait for ever, while `index` says what is missing.
last=$("${sbatch[@]}" --dependency="afterany:${array%;*}" "$here/index.sbatch" "${index[@]}")
echo "Submitted the array ${array%;*} of $tasks tasks, and the index job ${last%;*}. Their logs are featcache-*.log." >&2
echo "${last%;*}"
