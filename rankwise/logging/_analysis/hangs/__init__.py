"""Explains a hang: which calls are stuck, and which ranks are the root cause."""
