"""Every rank's time in exclusive accounts, over intervals that all ranks share."""
