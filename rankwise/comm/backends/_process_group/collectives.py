"""Each collective in terms of a transport's primitives."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import groupby

import torch
from torch import Tensor

from rankwise._common.errors import InputError
from rankwise.comm._reduction import Reduction
from rankwise.comm.backends._interface.staging import (
    NOTHING,
    Part,
    Staging,
    as_bytes,
    await_device,
    host_empty,
    part_of,
    parts_overlap,
    require_one_dtype,
    share_memory,
    split,
)
from rankwise.comm.backends._interface.transport import PIECE_BYTES, Transport, signature

Tensors = Sequence[Tensor]


class Collective:
    """One call, which may coalesce several operations. `run` does the communication.

    The other methods check the arguments and stage the tensors first, so a mistake leaves the group usable.
    Each operation begins by comparing what the ranks have passed, so that none gets a value nobody sent.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport, self._rank, self._size = transport, transport.rank, transport.size
        self._staging = Staging()
        self._steps: list[Callable[[], object]] = []

    def run(self) -> None:
        self._staging.run(lambda: [step() for step in self._steps])

    def all_reduce(self, tensors: Tensors, reduction: Reduction) -> "Collective":
        """Adjacent tensors of one dtype are reduced together."""
        for (dtype, sparse), run in groupby(tensors, lambda tensor: (tensor.dtype, tensor.is_sparse)):
            if sparse:
                self._steps += [_sparse_sum(self._transport, tensor, reduction) for tensor in run]
            else:
                working = reduction.working_dtype(dtype)
                data = self._staging.update(list(run))
                self._agree("all_reduce", len(data), dtype, reduction.name)
                self._reduce_in_place(data.view(working), reduction)
        return self

    def reduce(self, tensor: Tensor, reduction: Reduction, root: int) -> "Collective":
        working = reduction.working_dtype(tensor.dtype)
        data = self._staging.update([tensor]) if self._rank == root else self._staging.read([tensor])
        self._agree("reduce", len(data), tensor.dtype, reduction.name, root)
        return self.add(partial(self._transport.reduce, data.view(working), reduction, root))

    def broadcast(self, tensor: Tensor, root: int) -> "Collective":
        data = as_bytes(self._staging.read([tensor]) if self._rank == root else self._staging.write([tensor]))
        self._agree("broadcast", len(data), tensor.dtype, root)
        return self.add(partial(self._transport.broadcast, data, root))

    def all_gather(self, outputs: Tensors, tensor: Tensor) -> "Collective":
        """`outputs` is one tensor for all ranks, or one for each."""
        size, rank = self._size, self._rank
        _same_dtype(outputs, [tensor])
        if len(outputs) == size:
            _expect(outputs[rank].numel(), tensor.numel(), "This rank's own output")
            # A library gathers small, equal parts in fewer messages. Others go straight to their tensors.
            if size <= 2 or size * tensor.nbytes > PIECE_BYTES or len(set(_counts(outputs))) > 1:
                return self.all_to_all(outputs, _counts(outputs), [tensor], None, "all_gather")
        _expect(sum(_counts(outputs)), size * tensor.numel(), f"The output of a gather over {size} ranks")
        data, out = as_bytes(self._staging.read([tensor])), as_bytes(self._staging.write(outputs))
        self._agree("all_gather", len(data), tensor.dtype)
        own = out[rank * len(data) : (rank + 1) * len(data)]
        if own.data_ptr() != data.data_ptr():  # FSDP gathers in place
            self.add(lambda: own.copy_(data.clone() if share_memory(own, data) else data))
        return self.add(partial(self._transport.all_gather, out))

    def reduce_scatter(self, output: Tensor, inputs: Tensors, reduction: Reduction) -> "Collective":
        """`inputs` is one tensor for all ranks, or one for each."""
        transport, size = self._transport, self._size
        _same_dtype([output], inputs)
        counts = _counts(inputs) if len(inputs) == size else [output.numel()] * size
        _expect(output.numel(), counts[self._rank], "The output")
        _expect(sum(_counts(inputs)), sum(counts), f"The input of a reduce-scatter over {size} ranks")
        working = reduction.working_dtype(output.dtype)
        data = self._staging.read(inputs).view(working)
        out = self._staging.write([output], apart_from=data).view(working)
        self._agree("reduce_scatter", *counts, output.dtype, reduction.name)
        counts = [count * output.element_size() // working.itemsize for count in counts]
        return self.add(lambda: transport.reduce_scatter(out, reduction.scaled(data), counts, reduction))

    def all_to_all(
        self,
        outputs: Tensors,
        out_counts: list[int],
        inputs: Tensors,
        counts: list[int] | None,
        *call: object,
    ) -> "Collective":
        """Send `counts[r]` elements to each rank r, and receive `out_counts[r]`.

        Each side is one tensor for all ranks, one for each, or none. Without `counts`, every rank is sent the
        whole input. `call` is the name and root of the collective that this stands for, if it is another.
        """
        rank, dtype = self._rank, (outputs or inputs)[0].dtype
        _same_dtype(outputs, inputs)
        if counts is None:
            counts = [inputs[0].numel()] * self._size
            outgoing = [self._staging.part(inputs[0], read=True, write=False)] * self._size
        else:
            outgoing = self._parts(inputs, counts, write=False)
        _expect(out_counts[rank], counts[rank], "The part that this rank receives from itself")
        incoming = self._parts(outputs, out_counts, write=True)
        is_in_place = incoming[rank].address == outgoing[rank].address
        if parts_overlap(incoming[:rank] + incoming[rank + is_in_place :], outgoing):
            incoming = self._parts(outputs, out_counts, write=True, in_place=False)
        balance = _balance(rank, tuple(counts), tuple(out_counts), dtype)
        self.add(partial(self._transport.agree, signature("all_to_all", *call), balance))
        return self.add(partial(self._transport.all_to_all, incoming, outgoing))

    def gather(self, outputs: Tensors, tensor: Tensor, root: int) -> "Collective":
        """On the root, `outputs` is one tensor for all ranks or one for each. Elsewhere it is empty."""
        size = self._size
        out_counts = _counts(outputs) if len(outputs) == size else [tensor.numel() * len(outputs)] * size
        _expect(sum(_counts(outputs)), sum(out_counts), f"The output of a gather over {size} ranks")
        return self.all_to_all(outputs, out_counts, [tensor], _only(root, tensor, size), "gather", root)

    def scatter(self, tensor: Tensor, inputs: Tensors, root: int) -> "Collective":
        counts = _counts(inputs) or [0] * self._size
        return self.all_to_all([tensor], _only(root, tensor, self._size), inputs, counts, "scatter", root)

    def add(self, step: Callable[[], object]) -> "Collective":
        """A step must not refer to this object, or its tensors would live until a garbage collection."""
        self._steps.append(step)
        return self

    def _parts(
        self, tensors: Tensors, counts: list[int], *, write: bool, in_place: bool = True
    ) -> list[Part]:
        parts = [self._staging.part(own, read=not write, write=write, in_place=in_place) for own in tensors]
        if len(parts) == 1:
            item = tensors[0].element_size()
            return split(parts[0], [count * item for count in counts])
        return parts or [NOTHING] * self._size

    def _agree(self, *call: object) -> None:
        self.add(partial(self._transport.agree, signature(*call)))

    def _reduce_in_place(self, data: Tensor, reduction: Reduction) -> "Collective":
        if reduction.factor is not None:
            self.add(lambda: data.copy_(reduction.scaled(data)))
        return self.add(partial(self._transport.all_reduce, data, reduction))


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


def _sparse_sum(transport: Transport, tensor: Tensor, reduction: Reduction) -> Callable[[], None]:
    """For the gradients of sparse embeddings: every rank collects every rank's entries, and adds them up."""
    if reduction.name != "SUM":
        raise InputError(
            f"A sparse tensor can be summed, but not reduced with {reduction.name}. Use to_dense()."
        )
    size = transport.size
    await_device(tensor.device)

    def collect(rows: Tensor, counts: list[int]) -> Tensor:
        width = rows.shape[1:].numel()
        out = host_empty(sum(counts) * width, rows.dtype)
        incoming = split(part_of(out), [count * width * rows.element_size() for count in counts])
        transport.all_to_all(incoming, [part_of(rows.contiguous())] * size)
        return out.view(sum(counts), *rows.shape[1:])

    def step() -> None:
        own = tensor.detach().coalesce().cpu()
        indices, values = own.indices().t(), own.values()
        transport.agree(signature("sparse all_reduce", own.shape, own.sparse_dim(), own.dtype))
        lengths = host_empty(size, torch.int64).fill_(len(values))
        transport.all_gather(as_bytes(lengths))
        entries = collect(indices, lengths.tolist()).t(), collect(values, lengths.tolist())
        with torch.inference_mode(False), torch.no_grad():
            entries = entries[0].clone(), entries[1].clone()
            tensor.copy_(torch.sparse_coo_tensor(*entries, own.shape, check_invariants=False).coalesce())

    return step


@lru_cache(maxsize=64)
def _balance(rank: int, sent: tuple[int, ...], received: tuple[int, ...], dtype: torch.dtype) -> int:
    """A part's sender adds a hash of it, and its receiver subtracts one. The total is 0 if they all agree."""
    added = sum(signature(rank, peer, count, dtype) for peer, count in enumerate(sent) if count)
    return added - sum(signature(peer, rank, count, dtype) for peer, count in enumerate(received) if count)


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
    require_one_dtype(outputs)
    require_one_dtype(inputs)
