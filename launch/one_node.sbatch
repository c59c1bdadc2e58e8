#!/bin/sh
# One server over the GPUs of one node:
#   sbatch --gpus-per-node=4 --time=8:00:00 one_node.sbatch --model-path MODEL

#SBATCH --job-name=lockstep
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=16
#SBATCH --mem=128G
#SBATCH --signal=TERM@150

exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" python -m launch.slurm "$@"
