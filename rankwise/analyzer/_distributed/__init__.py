"""What the ranks do together: collectives that also propagate errors, and shared progress."""
