"""What the controller and the agents both use: their protocol, the parsers, and facts about a host."""
