"""Runs a command on the real GPUs if there are any, and otherwise over the fake driver. It says which.

PYTHONPATH=tests python -m support.fake_cuda [--always] COMMAND...
"""

import os
import sys

import torch

from support.fake_cuda import environment

always = sys.argv[1] == "--always"
command = sys.argv[1 + always :]
if count := not always and torch.cuda.is_available() and torch.cuda.device_count():
    print(f"torch {torch.__version__} on real GPUs: {count} x {torch.cuda.get_device_name()}", flush=True)
else:
    print(f"torch {torch.__version__} over the fake CUDA driver, with no GPU", flush=True)
    os.environ.update(environment())
os.execvp(command[0], command)
