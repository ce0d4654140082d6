#!/usr/bin/env bash
# sbatch launch/train.slurm greyreid --data /shared/market --out /shared/runs/paper
#SBATCH --job-name=greyreid
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR

# --kill-on-bad-exit=0: a rank that exits after saving must not cause the others to be killed.
# --wait: the timeout for a hung rank, which must exceed rank 0's MLflow timeout of 60 s.
# Some releases of srun do not inherit the job's CPUs per task.
srun --kill-on-bad-exit=0 --wait=120 --cpus-per-task="$SLURM_CPUS_PER_TASK" greyreid train "$@"
exit_code=$?

# 75: the ranks received SIGUSR1 before the time limit, and saved a checkpoint.
if [ "$exit_code" -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$exit_code"
