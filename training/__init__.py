"""The parts of a run that no task changes: mesh, optimizer, step, checkpoints and logs."""
