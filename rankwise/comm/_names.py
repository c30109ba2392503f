"""The names of backends: what users call ours, and what torch calls them."""

import torch.distributed as dist

from rankwise.accelerator import get_accelerator

# Our name for each backend, and torch's: it keeps `mpi` for its own build, and Intel's bindings take `ccl`.
TORCH_NAMES = {"mpi": "rankwise_mpi", "ccl": "rankwise_ccl", "shm": "rankwise_shm"}
# gloo behind our process group, for a device whose tensors torch's own gloo group refuses.
STAGED_GLOO = "rankwise_gloo"
OUR_NAMES = {torch_name: name for name, torch_name in TORCH_NAMES.items()} | {STAGED_GLOO: "gloo"}


def backend_of(group: dist.ProcessGroup | None) -> str:
    """Our name for the backend of a group that this process belongs to."""
    name = str(dist.get_backend(group))
    if name == "undefined" or ":" in name:  # there is one for each device type, so name the accelerator's
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        name = backends.get(get_accelerator().name) or next(iter(backends.values()))
    return OUR_NAMES.get(name, name)
