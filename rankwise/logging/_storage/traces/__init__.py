"""The reader of torch.profiler's traces."""
