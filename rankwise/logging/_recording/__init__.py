"""Keeps what a running process does, in bounded memory."""
