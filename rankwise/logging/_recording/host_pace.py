"""Estimates how long the host would take over a step if it never had to wait for its device."""

from collections import deque

import numpy as np

from rankwise.logging._model.profile import Values

_STEPS = 256
# A host also waits, unseen, in a launch when the device's queue is full. So its time in the model is believed
# only up to about what a full queue takes to launch, or to a usual cost for each operator.
_QUEUE_NS, _OPERATOR_NS = 50e6, 50e3


class HostPace:
    def __init__(self) -> None:
        self._steps: deque[Values] = deque(maxlen=_STEPS)

    def add(self, lengths: Values, waiting: Values, certain: Values, operators: Values) -> None:
        """For each step, on the host's clock. `certain` is its time outside any launch that may wait."""
        self._steps.extend(np.stack([lengths, waiting, certain, operators], axis=1)[-_STEPS:])

    def facts(self) -> dict[str, float | str]:
        """Waiting is sampled, so it is known only on average. The quickest steps may have had none at all."""
        if not self._steps:
            return {}
        steps = np.array(self._steps)
        lengths, waiting, certain, _ = steps.mean(axis=0).tolist()
        operators = float(np.median(steps[:, 3]))
        believed = certain + max(_QUEUE_NS, operators * _OPERATOR_NS)
        need = min(lengths - waiting, float(np.quantile(steps[:, 0], 0.1)), believed)
        return {"host_step_ns": max(need, 0), "operators": operators}
