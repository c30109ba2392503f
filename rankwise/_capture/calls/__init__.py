"""Observes every collective in the process, and finds out when each one ends."""
