"""Tells from an exception's text what kind of failure it is. The texts are torch's, gloo's and NCCL's."""

import re

DEVICE_IS_FULL = re.compile(
    r"^(torch\.[\w.]*)?OutOfMemoryError|\b(CUDA|HIP|XPU|MPS backend)( error:| failure \d*)? '?out of memory"
    r"|(CU|HIP)(BLAS|DNN)_STATUS_ALLOC_FAILED|UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY"
    # torch asks NVML for its message on a full device, and fails with this where NVML does not answer.
    r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED at .*CUDACachingAllocator"
)
HOST_IS_FULL = re.compile(
    r"^[\w.]*(?<!OutOf)MemoryError|DefaultCPUAllocator: (can't allocate|not enough) memory"
    r"|Cannot allocate memory|std::bad_alloc|out of shared memory"
)
KILLED_WORKER = re.compile(r"DataLoader worker \(pid.*(killed by signal: Killed|exited unexpectedly)")
FAULTY_KERNEL = re.compile(
    r"device-side assert triggered|an illegal (memory access|instruction) was encountered"
    r"|misaligned address|unspecified launch failure"
)
"""After one of these, or of the next, every call to the device fails."""
FAULTY_DEVICE = re.compile(r"uncorrectable (ECC|NVLink) error|UR_RESULT_ERROR_DEVICE_LOST")
DEVICE_ERROR = re.compile(
    r"^torch\.AcceleratorError|\b(CUDA|HIP|cuDNN)( driver)? error|Triton Error \[(CUDA|HIP)\]"
)
LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|remote process exited|ncclRemoteError"
    r"|Failed to recv, got 0 bytes|gloo/transport.*(Broken pipe|Socket closed|Connection refused)"
)
"""The effect of another rank's end."""
