"""Keeps standard output fit for a program to read, though libraries greet on it."""

import os
import sys


def divert_native_output() -> None:
    """From now on, what C and C++ code prints goes to standard error. Python's `print` is as before."""
    if sys.stdout is sys.__stdout__ and sys.stdout is not None:
        sys.stdout.flush()
        own = os.dup(sys.stdout.fileno())
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        sys.stdout = os.fdopen(own, "w", buffering=1, encoding=sys.stdout.encoding)
