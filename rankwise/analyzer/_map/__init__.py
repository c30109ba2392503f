"""The map: reading batches, running the metrics in worker processes, and saving scores as part files."""
