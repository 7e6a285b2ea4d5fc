"""What surrounds the loop: metrics, the run folder, checkpoints, evaluation and the terminal."""
