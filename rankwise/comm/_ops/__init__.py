"""The collectives and point-to-point calls, with fallbacks for what a backend lacks."""
