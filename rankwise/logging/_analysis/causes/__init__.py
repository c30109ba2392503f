"""Finds why a job is slow, and what mending each cause would gain. `find.py` runs the rules."""
