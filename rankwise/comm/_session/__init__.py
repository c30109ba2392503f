"""The process's comms logger, and its link to the running job."""
