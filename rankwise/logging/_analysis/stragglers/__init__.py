"""Finds the ranks that hold the others up, and what that costs."""
