"""The reduce: sorting the scores across the ranks, and writing the output files."""
