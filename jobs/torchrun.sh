#!/usr/bin/env bash
# Builds this node's share under torchrun, then waits for the other nodes and indexes. Run it on every node:
#
#     jobs/torchrun.sh --nnodes=2 --node-rank=0 --master-addr=node0 -- av2 --inputs /data/av2 --out /data/cache
#
# Options before the -- go to torchrun, and the words after it to `featcache build`. When it exits with 0, the cache is
# complete, so training can follow it with &&. INDEX_WAIT is how many seconds to wait for the slowest node.
set -euo pipefail

usage() {
    echo "Usage: $0 [TORCHRUN OPTIONS] -- JOB --out CACHE [BUILD OPTIONS]" >&2
    exit 2
}

# One process a node is enough: it starts a worker for each core.
torchrun=(torchrun --nproc-per-node=1)
while [[ $# -gt 0 && $1 != -- ]]; do
    torchrun+=("$1")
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

"${torchrun[@]}" -m featcache build "$@" &
# bash would die of a signal without passing it on, and the build commits its work when it gets one.
trap 'kill $!; wait $! || true; exit 143' TERM
trap 'kill $!; wait $! || true; exit 130' INT
wait $!
exec featcache index --wait "${INDEX_WAIT:-86400}" "${index[@]}"
