"""What programs written for DeepSpeed use beyond the core of the interface."""

import mmap

import pytest
import torch

import rankwise.accelerator
from rankwise.accelerator import AcceleratorError
from rankwise.accelerator._devices.cpu import CpuAccelerator
from support.vendors import needs_sim

CPU = CpuAccelerator()


def test_the_older_module_and_the_private_name():
    from rankwise.accelerator.real_accelerator import get_accelerator, set_accelerator

    assert get_accelerator is rankwise.accelerator.get_accelerator
    assert set_accelerator is rankwise.accelerator.set_accelerator
    assert CPU._name == "cpu"


def test_names_that_are_left_out_are_absent_and_say_where_to_go():
    with pytest.raises(AttributeError, match=r"deepspeed\.accelerator\.get_accelerator\(\)\.get_op_builder"):
        CPU.get_op_builder("FusedAdam")
    with pytest.raises(AttributeError, match="has no attribute 'synchronise'"):
        CPU.synchronise()


def test_tensor_types_take_keywords():
    sized = CPU.LongTensor(size=(2, 3))
    assert (sized.shape, sized.dtype) == ((2, 3), torch.int64)
    assert CPU.IntTensor([1], device="meta").is_meta
    leaf = CPU.HalfTensor(data=[1, 2], requires_grad=True)
    assert (leaf.tolist(), leaf.dtype, leaf.requires_grad) == ([1, 2], torch.float16, True)


@needs_sim
def test_pinning_takes_deepspeeds_parameters(alone):
    def check():
        accelerator, table = rankwise.accelerator.get_accelerator(), torch.arange(6.0).view(2, 3)
        pinned = [
            accelerator.pin_memory(table, align_bytes=0),
            accelerator.pin_memory(table.t(), align_bytes=1 << 16),
            accelerator.pin_memory(table, make_copy=False),
            accelerator.pin_memory(table, make_copy=False, match_shape=False, align_bytes=0),
            accelerator.pin_empty(2, 3, dtype=torch.int8),
            accelerator.pin_empty_like(table.to(accelerator.device_name()), dtype=torch.int8),
        ]
        assert all(tensor.is_pinned() for tensor in pinned)
        assert pinned[0].data_ptr() % mmap.PAGESIZE == pinned[1].data_ptr() % (1 << 16) == 0
        assert (pinned[0].tolist(), pinned[1].tolist()) == (table.tolist(), table.t().tolist())
        return [(*tensor.shape, tensor.itemsize) for tensor in pinned[2:]]

    assert alone(check, RANKWISE_ACCELERATOR="sim") == [(2, 3, 4), (6, 4), (2, 3, 1), (2, 3, 1)]


def test_pinning_refuses_what_it_cannot_do():
    with pytest.raises(AcceleratorError, match="power of two"):
        CPU.pin_memory(torch.ones(1), align_bytes=3)
    with pytest.raises(AcceleratorError, match="must be 'cpu'"):
        CPU.pin_empty(1, dtype=torch.int8, device="cuda")
