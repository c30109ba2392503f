"""A job that was restarted: its attempts, and what the restarts cost."""
