"""Profiles the steps that `RANKWISE_PROFILE_STEPS` names into the run's folder."""

from rankwise._capture.probe import Probe
from rankwise._capture.run_log import RunLog
from rankwise._capture.training import Training
from rankwise.logging._recording.recorder import Recorder


class Profiling(Probe):
    loss = "no profile is taken"

    def __init__(self, training: Training, recorder: Recorder, log: RunLog) -> None:
        self._training, self._recorder, self._log = training, recorder, log
