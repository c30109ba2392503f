"""Compares two runs. Each is measured by itself, per rank and per step, so they need not be alike."""
