#!/bin/bash
# One cache on the local disks of a job's nodes: sbatch train.sbatch train.py ARGUMENTS...
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
set -euo pipefail

# Every node reads it, so it goes in the shared home folder.
export CACHEPROXY_TOKEN_FILE="${CACHEPROXY_TOKEN_FILE:-$HOME/.cacheproxy-token}"
[ -s "$CACHEPROXY_TOKEN_FILE" ] || (umask 077 && openssl rand -hex 32 > "$CACHEPROXY_TOKEN_FILE")
# A local SSD, and never a folder that the nodes share.
export CACHEPROXY_CACHE_DIR="${CACHEPROXY_CACHE_DIR:-/tmp/cacheproxy-$USER}"

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun cacheproxy run --peers auto -- \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first:29400" "$@"
