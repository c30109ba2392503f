"""Reads how much memory the process, its workers and its device use."""

from rankwise._capture.probe import Probe
from rankwise._capture.training import Training
from rankwise.logging._recording.recorder import Recorder


class MemoryProbe(Probe):
    loss = "memory is not followed"

    def __init__(self, training: Training, recorder: Recorder) -> None:
        self._training, self._recorder = training, recorder
