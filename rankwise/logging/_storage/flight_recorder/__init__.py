"""Reads the dumps of torch's flight recorder as a `Job`, without torch and trusting nothing in them."""
