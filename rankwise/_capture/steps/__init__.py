"""Observes the training step: where it ends, its phases, and the lines that its time goes to."""
