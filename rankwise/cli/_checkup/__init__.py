"""What `rankwise doctor` finds out: facts about the installation, and checks on the hardware."""
