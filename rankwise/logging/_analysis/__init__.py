"""Turns a `Job` into a `Summary`. `pipeline.py` runs the stages in order."""
