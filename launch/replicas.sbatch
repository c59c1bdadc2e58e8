#!/bin/sh
# One server for each GPU, on ports of their own and with one API key:
#   sbatch --ntasks=8 --time=8:00:00 replicas.sbatch --model-path MODEL

#SBATCH --job-name=lockstep
#SBATCH --ntasks=8
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=8G
#SBATCH --signal=TERM@150

# A replica that has ended for good leaves the others serving.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --wait=0 --kill-on-bad-exit=0 \
    python -m launch.slurm --replicas "$@"
