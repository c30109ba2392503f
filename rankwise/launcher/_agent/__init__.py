"""What runs on each host: the agent checks the host, starts its ranks and reports to the controller."""
