"""A valid call of `torch.distributed` is valid with our function of the same name."""

import inspect
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as torch_dist

import rankwise.comm as dist
from rankwise._common.errors import InputError
from rankwise.comm._ops import in_flight

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)
    SHARED = [
        name
        for name in dir(torch_dist)
        if name[0] != "_" and callable(getattr(torch_dist, name))
        if getattr(dist, name) is not getattr(torch_dist, name)
    ]
# DeepSpeed's name for the argument in the same place.
RENAMED = {"input": "tensor", "input_tensor": "tensor", "output": "output_tensor"}
RENAMED |= {"output_tensor_lists": "output_tensors", "input_tensor_list": "input_tensors"}


def signature(function):
    return inspect.signature(function.__init__ if inspect.isclass(function) else function)


def test_every_function_takes_torchs_keywords_and_needs_no_others():
    assert {"all_reduce", "broadcast", "new_group", "P2POp"} <= set(SHARED)
    for name in SHARED:
        ours, theirs = signature(getattr(dist, name)), signature(getattr(torch_dist, name)).parameters
        assert set(theirs) <= set(ours.parameters), name
        ours.bind(**{own: None for own, parameter in theirs.items() if parameter.default is parameter.empty})
        for own, parameter in theirs.items():
            assert parameter.default in (parameter.empty, ours.parameters[own].default), (name, own)


def test_every_function_takes_torchs_arguments_in_torchs_order():
    for name in SHARED:
        ours, theirs = (
            [p.name for p in signature(getattr(module, name)).parameters.values() if p.kind != p.KEYWORD_ONLY]
            for module in (dist, torch_dist)
        )
        for own, their in zip(ours, theirs, strict=False):
            if own == "prof":  # DeepSpeed has it there. A rank or a time-out in its place is recognized.
                assert their in ("group_src", "group_dst", "timeout", "weights_only"), name
                break
            assert own in (their, RENAMED.get(their)), name


def test_ranks_may_be_counted_within_the_group(ranks):
    def exercise():
        group, rank = dist.new_group([1, 2]), dist.get_rank()
        if rank == 0:
            return None
        own = [torch.tensor([rank]) for _ in range(7)]
        dist.broadcast(own[0], group=group, group_src=1)
        dist.broadcast(own[1], None, group, False, 1)
        dist.reduce(own[2], group=group, group_dst=0)
        dist.scatter(
            own[3], [torch.tensor([5]), torch.tensor([6])] if rank == 2 else None, group=group, group_src=1
        )
        parts = [torch.tensor([0]), torch.tensor([0])] if rank == 2 else None
        dist.gather(torch.tensor([rank]), parts, group=group, group_dst=1)
        if rank == 1:
            dist.send(own[4], group=group, group_dst=1)
            dist.irecv(own[5], group=group, group_src=1).wait()
        else:
            dist.recv(own[4], group=group, group_src=0)
            dist.isend(own[5], group=group, group_dst=0).wait()
        dist.broadcast_object_list(box := [rank], group=group, group_src=1)
        with pytest.raises(InputError, match="group_src=2, but the group's ranks are 0 to 1"):
            dist.broadcast(own[6], group=group, group_src=2)
        with pytest.raises(InputError, match="both dst=1 and group_dst=0"):
            dist.reduce(own[6], 1, group=group, group_dst=0)
        with pytest.raises(InputError, match="needs src="):
            dist.broadcast(own[6], group=group)
        return torch.cat(own[:6] + (parts or [])).tolist(), box

    assert ranks(3).run(exercise) == [None, ([2, 2, 3, 5, 1, 2], [2]), ([2, 2, 2, 6, 1, 2, 1, 2], [2])]


def test_torchs_names_for_tensors_and_its_defaults_work(ranks):
    def exercise():
        rank, whole = dist.get_rank(), [torch.zeros(3) for _ in range(3)]
        own, part, rows = torch.tensor([rank + 0.0]), torch.zeros(2, 1), torch.zeros(3, 2, 1)
        dist.all_gather_into_tensor(output_tensor=whole[0], input_tensor=own)
        dist.all_gather_single(output_tensor=whole[1], input_tensor=own)
        dist.all_to_all_single(output=whole[2], input=own.repeat(3))
        dist.reduce_scatter_tensor(output=part[0], input=whole[0])
        dist.reduce_scatter_single(output=part[1], input=whole[0], op=dist.ReduceOp.AVG)
        dist.all_gather_coalesced(output_tensor_lists=list(map(list, rows)), input_tensor_list=[own, -own])
        dist.broadcast_object_list(box := [rank])
        with pytest.raises(TypeError, match="one of tensor= and input=, but got both"):
            dist.all_to_all_single(whole[0], whole[1], input=whole[1])
        return [tensor.flatten().tolist() for tensor in (*whole, part, rows)], box

    assert ranks(3).run(exercise)[2] == ([*[[0, 1, 2]] * 3, [6, 2], [0, 0, 1, -1, 2, -2]], [0])


@pytest.mark.parametrize(
    ("name", "arguments", "option"),
    [
        ("barrier", (), {"timeout": timedelta(seconds=77)}),
        ("all_reduce", (torch.ones(1),), {"config": "a backend's own"}),
        ("broadcast_object_list", ([1],), {"weights_only": True}),
    ],
)
def test_a_newer_option_reaches_torch_or_is_refused_with_the_reason(ranks, name, arguments, option):
    def exercise():
        ((keyword, value),) = option.items()
        if keyword not in inspect.signature(getattr(torch_dist, name)).parameters:
            with pytest.raises(InputError, match=f"has no {keyword}= for {name}"):
                getattr(dist, name)(*arguments, **option)
            return
        with mock.patch.object(torch_dist, name, autospec=True, return_value=None) as theirs:
            getattr(dist, name)(*arguments, **option)
        assert theirs.call_args.kwargs == {keyword: value}

    ranks(3).run(exercise)


def test_an_ordinary_asynchronous_call_returns_torchs_handle_and_keeps_nothing(ranks):
    def exercise():
        dist.barrier()
        kind = type(work := dist.all_reduce(torch.ones(2), async_op=True))
        work.wait()
        del work
        dist.all_reduce(torch.ones(2, 2).t(), async_op=True).wait()
        return kind is torch_dist.Work, len(in_flight.unordered)

    assert ranks(3).run(exercise) == [(True, 0)] * 3


def test_a_call_that_copies_back_is_refused_inside_torchs_coalescing_manager(ranks):
    def exercise():
        with torch_dist.distributed_c10d._coalescing_manager():
            dist.all_reduce(total := torch.ones(2))
            for tensor, op in ((torch.ones(2, 2).t(), dist.ReduceOp.SUM), (total, dist.ReduceOp.AVG)):
                with pytest.raises(InputError, match="inside torch's coalescing manager"):
                    dist.all_reduce(tensor, op)
        return total.tolist()

    assert ranks(3).run(exercise) == [[3, 3]] * 3
