"""Check that a job's ranks start and reach each other.

rankwise run --num_gpus 2 examples/launch_hello.py
rankwise run --hostfile hosts examples/launch_hello.py
srun --ntasks 4 python examples/launch_hello.py
"""

import socket

import torch

import rankwise.comm as dist
from rankwise.accelerator import get_accelerator

dist.init_distributed(verbose=False)
device = get_accelerator().current_device_name()
total = torch.tensor(float(dist.get_rank()), device=device)
dist.all_reduce(total)
print(
    f"rank {dist.get_rank()} of {dist.get_world_size()}, local rank {dist.get_local_rank()} "
    f"on {socket.gethostname()} ({device}): the ranks' numbers add up to {total.item():.0f}"
)
dist.destroy_process_group()
