#!/bin/sh
# One server over the GPUs of several nodes:
#   sbatch --nodes=2 --time=8:00:00 several_nodes.sbatch --model-path MODEL

#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=16
#SBATCH --mem=128G
#SBATCH --signal=TERM@150

# Once one node has ended for good, the others get 30 s to follow.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --wait=30 python -m launch.slurm "$@"
