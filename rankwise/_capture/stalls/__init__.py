"""Finds out where a quiet rank is, and whether it moves."""
