"""Batch samplers that draw from the analyzer's index."""
