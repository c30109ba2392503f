"""The environment variable that names the accelerator."""

import os

VARIABLES = ("RANKWISE_ACCELERATOR", "DS_ACCELERATOR")
"""The first wins. DeepSpeed reads the second too, and refuses names that only we know."""


def request() -> tuple[str, str]:
    """The variable in force and its value, which is empty if neither is set."""
    values = ((name, os.environ.get(name, "").strip()) for name in VARIABLES)
    return next(((name, value) for name, value in values if value), (VARIABLES[-1], ""))
