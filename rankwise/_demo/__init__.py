"""The program behind `rankwise demo`. Its training loop, in `train.py`, is the one to copy."""
