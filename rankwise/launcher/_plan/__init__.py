"""Placement: which ranks run on which host, and the commands that reach those hosts. It starts nothing."""
