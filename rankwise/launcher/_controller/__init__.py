"""What the user's command runs: it starts the agents, merges their output and decides when the job ends."""
