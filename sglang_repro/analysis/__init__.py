"""What result files say. It reads nothing else."""
