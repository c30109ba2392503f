"""How much memory a job uses, and whether that grows."""
