#!/usr/bin/env bash
# The job that submit.sh runs after the array. Its arguments are those of `featcache index`.
#SBATCH --job-name=featcache-index
#SBATCH --output=featcache-%j.log
#SBATCH --open-mode=append
#SBATCH --nodes=1
#SBATCH --requeue
exec featcache index "$@"
