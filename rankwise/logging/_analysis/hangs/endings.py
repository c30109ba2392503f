"""Says how a rank that failed ended: the reason, the step and the phase, and what to do about it."""

from collections.abc import Iterator
from typing import Literal

from rankwise._common import error_kinds, words
from rankwise.logging._analysis.memory import exhaustion
from rankwise.logging._model.job import Job
from rankwise.logging._model.records import RankLog

Ending = Literal["exception", "killed", "out_of_memory", "device_error"]

_MAX_ERROR = 300
_PHASES = {  # by a frame that shows it. A backward pass may run the model again, and an optimizer run both.
    "the backward pass": ("torch/autograd/graph.py", "torch/autograd/__init__.py"),
    "the data loader": ("torch/utils/data/",),
    "the forward pass": ("torch/nn/",),
    "the optimizer's step": ("torch/optim/",),
}
_FIND_THE_KERNEL = (
    "to find the kernel, look for its `Assertion ... failed` line in the rank's standard error, or run again "
    "with CUDA_LAUNCH_BLOCKING=1"
)


def ending_of(job: Job, log: RankLog) -> Ending:
    if exhaustion.ran_out(job, log):
        return "out_of_memory"
    kinds = error_kinds.DEVICE_ERROR, error_kinds.FAULTY_KERNEL, error_kinds.FAULTY_DEVICE
    if any(kind.search(log.error) for kind in kinds):
        return "device_error"
    return "exception" if log.error else "killed"


def error_of(log: RankLog) -> str:
    """Without the figures of torch's message on a full device, which `explained` puts into other words."""
    brief, cut, _ = log.error.partition(". Tried to allocate ")
    return words.shortened(brief if cut and brief.endswith("out of memory") else log.error, _MAX_ERROR)


def explained(job: Job, log: RankLog) -> Iterator[str]:
    """The sentences that follow the one which says where the rank ended."""
    ending, step = ending_of(job, log), log.last_step
    if log.error and (log.steps or ending != "exception"):
        phase = next((name for name, files in _PHASES.items() if _is_in(log, files)), "")
        yield f"that was in step {step:,}{phase and f', in {phase}'}"
    elif log.steps:
        yield f"its log ends in step {step:,}"
    if error_kinds.DEVICE_IS_FULL.search(log.error):
        yield from exhaustion.of_device(log)
    elif ending == "out_of_memory" or error_kinds.KILLED_WORKER.search(log.error):
        yield from exhaustion.of_host(job, log)
    elif error_kinds.FAULTY_DEVICE.search(log.error):
        yield "that is a fault of the device: look for an Xid in its host's dmesg, and leave the host out"
    elif ending == "device_error":
        yield "a device reports an error at some later call, so its cause may be an earlier line or step"
        if "device-side assert" in log.error:
            yield "such an assert is usually an index or a label that is out of range"
        yield _FIND_THE_KERNEL
    elif log.signal == "SIGABRT" and not log.error:
        yield "the reason is in its standard error"
        if log.identity.accelerator not in (None, "cpu"):
            yield "NCCL's watchdog aborts a process after a timeout, a lost peer or an error of the device"
            yield "if it was a device-side assert, run again with CUDA_LAUNCH_BLOCKING=1 to find the kernel"
    elif not (log.error or log.signal):
        yield from exhaustion.of_host(job, log)


def _is_in(log: RankLog, files: tuple[str, ...]) -> bool:
    return any(file in frame.partition(" in ")[0] for frame in log.stack for file in files)
