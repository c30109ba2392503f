"""Starts a job: rank discovery, rendezvous, start-up and groups."""
