"""DeepSpeed's questions about what the installed torch can do."""

import torch.distributed as dist


def has_all_gather_into_tensor() -> bool:
    """Whether `all_gather_into_tensor` works. It does on every torch that rankwise supports."""
    return dist.is_available()


def has_reduce_scatter_tensor() -> bool:
    """Whether `reduce_scatter_tensor` works. It does on every torch that rankwise supports."""
    return dist.is_available()


def has_all_reduce_coalesced() -> bool:
    """Whether `all_reduce_coalesced` works. It does on every torch that rankwise supports."""
    return dist.is_available()


def has_coalescing_manager() -> bool:
    """Whether `all_gather_coalesced` makes a single call. It does on every torch that rankwise supports."""
    return dist.is_available()
