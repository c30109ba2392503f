"""torch's dispatcher operators for communication, and what each means in our terms."""

from typing import NamedTuple


class Meaning(NamedTuple):
    op: str
    """Our function's name."""
    payload: int | None
    """The argument whose bytes are logged: the input, or the output of `recv` and `scatter`."""
    finishes_in_wait: bool = False
    """gloo does part of this job in `wait()`, so it must not be waited for twice."""


MEANINGS = {
    "allreduce_": Meaning("all_reduce", 0),
    "allreduce_coalesced_": Meaning("all_reduce", 0),
    "reduce_": Meaning("reduce", 0),
    "broadcast_": Meaning("broadcast", 0),
    "allgather_": Meaning("all_gather", 1),
    "allgather_coalesced_": Meaning("all_gather", 1),
    "_allgather_base_": Meaning("all_gather_into_tensor", 1),
    "allgather_into_tensor_coalesced_": Meaning("all_gather_into_tensor", 1),
    "reduce_scatter_": Meaning("reduce_scatter", 1, finishes_in_wait=True),
    "_reduce_scatter_base_": Meaning("reduce_scatter_tensor", 1, finishes_in_wait=True),
    "reduce_scatter_tensor_coalesced_": Meaning("reduce_scatter_tensor", 1, finishes_in_wait=True),
    "alltoall_": Meaning("all_to_all", 1),
    "alltoall_base_": Meaning("all_to_all_single", 1),
    "gather_": Meaning("gather", 1),
    "gather_into_tensor_": Meaning("gather", 1),
    "scatter_": Meaning("scatter", 0),
    "send": Meaning("send", 0),
    "recv_": Meaning("recv", 0),
    "recv_any_source_": Meaning("recv", 0),
    "barrier": Meaning("barrier", None),
    "monitored_barrier_": Meaning("monitored_barrier", None),
}
NOT_COMMUNICATION = {"check_for_nan"}
PEER_ARGUMENTS = ("root_rank", "dst", "src")

_SYMMETRIC_ALL_REDUCES = (
    "one_shot_all_reduce", "one_shot_all_reduce_out", "one_shot_all_reduce_copy",
    "one_shot_all_reduce_copy_out", "two_shot_all_reduce_", "two_shot_all_reduce_out", "multimem_all_reduce_",
    "multimem_one_shot_all_reduce", "multimem_one_shot_all_reduce_out",
)  # fmt: skip
SYMMETRIC = dict.fromkeys(_SYMMETRIC_ALL_REDUCES, "all_reduce") | {
    "multimem_all_gather_out": "all_gather_into_tensor",
    "reduce_scatter_out": "reduce_scatter_tensor",
    "nvshmem_all_to_all": "all_to_all_single",
    "all_to_all_vdev": "all_to_all_single",
    "all_to_all_vdev_2d": "all_to_all_single",
    "all_to_all_vdev_2d_offset": "all_to_all_single",
}
"""The operators of `symm_mem` in which a whole group meets. The fused ones make barriers instead."""
