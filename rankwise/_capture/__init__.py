"""Observes a running PyTorch program: its steps, its calls and where its time goes."""
