"""Each collective in terms of a transport's primitives.

A function here checks its arguments and stages its tensors at once, so a mistake leaves the group usable.
The step that it returns does the communication.
"""

from collections.abc import Callable, Sequence
from itertools import groupby

import torch
from torch import Tensor

from rankwise._errors import InputError
from rankwise.comm.backends._reduction import Reduction
from rankwise.comm.backends._staging import Staging, as_bytes, host_empty, overlap
from rankwise.comm.backends._transport import Transport

Step = Callable[[], object]
Tensors = Sequence[Tensor]


def in_turn(steps: Sequence[Step]) -> Step:
    return steps[0] if len(steps) == 1 else lambda: [step() for step in steps]


def all_reduce(transport: Transport, staging: Staging, tensors: Tensors, reduction: Reduction) -> Step:
    """Neighbours of one dtype travel together."""
    steps = []
    for (dtype, sparse), run in groupby(tensors, lambda tensor: (tensor.dtype, tensor.is_sparse)):
        if sparse:
            steps += [_sparse_sum(transport, tensor, reduction) for tensor in run]
        else:
            working = reduction.working_dtype(dtype)
            steps.append(_reduce_in_place(transport, staging.update(list(run)).view(working), reduction))
    return in_turn(steps)


def reduce(transport: Transport, staging: Staging, tensor: Tensor, reduction: Reduction, root: int) -> Step:
    working = reduction.working_dtype(tensor.dtype)
    data = staging.update([tensor]) if transport.rank == root else staging.read([tensor]).clone()
    return _reduce_in_place(transport, data.view(working), reduction)


def broadcast(transport: Transport, staging: Staging, tensor: Tensor, root: int) -> Step:
    data = as_bytes(staging.read([tensor]) if transport.rank == root else staging.write([tensor]))
    return lambda: transport.broadcast(data, root)


def all_gather(transport: Transport, staging: Staging, outputs: Tensors, tensor: Tensor) -> Step:
    """`outputs` is one tensor for all ranks, or a list that `one_each` has passed."""
    size, rank = transport.size, transport.rank
    _same_dtype(outputs, [tensor])
    if len(outputs) == size:
        _expect(outputs[rank].numel(), tensor.numel(), "This rank's own output")
        if any(output.numel() != tensor.numel() for output in outputs):
            return all_to_all(
                transport, staging, outputs, _counts(outputs), [tensor] * size, [tensor.numel()] * size
            )
    _expect(sum(_counts(outputs)), size * tensor.numel(), f"The output of a gather over {size} ranks")
    data, out = as_bytes(staging.read([tensor])), as_bytes(staging.write(outputs))
    own = out[rank * len(data) : (rank + 1) * len(data)]

    def step() -> None:
        if own.data_ptr() != data.data_ptr():  # FSDP gathers in place
            own.copy_(data.clone() if overlap(own, data) else data)
        transport.all_gather(out)

    return step


def reduce_scatter(
    transport: Transport, staging: Staging, output: Tensor, inputs: Tensors, reduction: Reduction
) -> Step:
    """`inputs` is one tensor for all ranks, or a list that `one_each` has passed."""
    size = transport.size
    _same_dtype([output], inputs)
    counts = _counts(inputs) if len(inputs) == size else [output.numel()] * size
    _expect(output.numel(), counts[transport.rank], "The output")
    _expect(sum(_counts(inputs)), sum(counts), f"The input of a reduce-scatter over {size} ranks")
    working = reduction.working_dtype(output.dtype)
    data = staging.read(inputs).view(working)
    out = staging.write([output], apart_from=data).view(working)
    counts = [count * output.element_size() // working.itemsize for count in counts]
    return lambda: transport.reduce_scatter(out, reduction.scaled(data), counts, reduction)


def all_to_all(
    transport: Transport,
    staging: Staging,
    outputs: Tensors,
    out_counts: list[int],
    inputs: Tensors,
    counts: list[int],
) -> Step:
    """End to end, `inputs` hold `counts[r]` elements for rank r; `outputs` take `out_counts[r]` from it."""
    _same_dtype(outputs, inputs)
    _expect(
        out_counts[transport.rank], counts[transport.rank], "The part that this rank receives from itself"
    )
    item = [*outputs, *inputs][0].element_size()
    data = staging.read(inputs)
    out = staging.write(outputs, apart_from=data)
    out_sizes, sizes = [count * item for count in out_counts], [count * item for count in counts]
    return lambda: transport.all_to_all(as_bytes(out), out_sizes, as_bytes(data), sizes)


def gather(transport: Transport, staging: Staging, outputs: Tensors, tensor: Tensor, root: int) -> Step:
    """On the root, `outputs` is one tensor for all ranks or one for each. Elsewhere it is empty."""
    size = transport.size
    out_counts = _counts(outputs) if len(outputs) == size else [tensor.numel() * len(outputs)] * size
    _expect(sum(_counts(outputs)), sum(out_counts), f"The output of a gather over {size} ranks")
    return all_to_all(transport, staging, outputs, out_counts, [tensor], _only(root, tensor, size))


def scatter(transport: Transport, staging: Staging, tensor: Tensor, inputs: Tensors, root: int) -> Step:
    counts = _counts(inputs) or [0] * transport.size
    return all_to_all(transport, staging, [tensor], _only(root, tensor, transport.size), inputs, counts)


def one_each(tensors: Tensors, size: int) -> Tensors:
    if len(tensors) != size:
        raise InputError(
            f"Expected a list of {size} tensors, one for each rank of the group, but got {len(tensors)}."
        )
    return tensors


def split_counts(tensor: Tensor, splits: Sequence[int] | None, size: int) -> list[int]:
    """Elements for each rank, from numbers of rows. With no `splits`, the rows are shared equally."""
    rows = len(tensor) if tensor.dim() else 1
    splits = list(splits or [rows // size] * size)
    if len(splits) != size or sum(splits) != rows or min(splits) < 0:
        raise InputError(
            f"A tensor of {rows} rows cannot be split as {splits} among {size} ranks. "
            "Give one size for each rank, adding up to the first dimension."
        )
    return [split * tensor.shape[1:].numel() for split in splits]


def _reduce_in_place(transport: Transport, data: Tensor, reduction: Reduction) -> Step:
    def step() -> None:
        if reduction.factor is not None:
            data.copy_(reduction.scaled(data))
        transport.all_reduce(data, reduction)

    return step


def _sparse_sum(transport: Transport, tensor: Tensor, reduction: Reduction) -> Step:
    """For the gradients of sparse embeddings: every rank collects every rank's entries, and adds them up."""
    if reduction.name != "SUM":
        raise InputError(
            f"A sparse tensor can be summed, but not reduced with {reduction.name}. Use to_dense()."
        )
    own = tensor.detach().coalesce().cpu()
    indices, values, size = own.indices().t(), own.values(), transport.size

    def collect(rows: Tensor, counts: list[int]) -> Tensor:
        width = rows.shape[1:].numel()
        out, data = host_empty(sum(counts) * width, rows.dtype), as_bytes(rows.reshape(-1).repeat(size))
        out_sizes = [count * width * rows.element_size() for count in counts]
        transport.all_to_all(as_bytes(out), out_sizes, data, [len(data) // size] * size)
        return out.view(sum(counts), *rows.shape[1:])

    def step() -> None:
        lengths = host_empty(size, torch.int64).fill_(len(values))
        transport.all_gather(as_bytes(lengths))
        entries = collect(indices, lengths.tolist()).t(), collect(values, lengths.tolist())
        with torch.inference_mode(False), torch.no_grad():
            entries = entries[0].clone(), entries[1].clone()
            tensor.copy_(torch.sparse_coo_tensor(*entries, own.shape, check_invariants=False).coalesce())

    return step


def _counts(tensors: Tensors) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _only(root: int, tensor: Tensor, size: int) -> list[int]:
    return [tensor.numel() * (rank == root) for rank in range(size)]


def _expect(found: int, wanted: int, what: str) -> None:
    if found != wanted:
        raise InputError(f"{what} must have {wanted} elements, but it has {found}.")


def _same_dtype(outputs: Tensors, inputs: Tensors) -> None:
    if outputs and inputs and outputs[0].dtype is not inputs[0].dtype:
        raise InputError(
            f"The output is {outputs[0].dtype} and the input {inputs[0].dtype}: give them one dtype."
        )
