"""Runs calls in order, on the right thread, and ends those that time out or lose a peer."""
