"""Reads what the device says of itself, through its accelerator, into the rank's ledger."""

import math
from collections.abc import Callable
from time import perf_counter_ns as now

from rankwise._capture.probe import Probe
from rankwise._capture.training import Training
from rankwise.accelerator import DeviceReport
from rankwise.logging._recording.recorder import Recorder

_PERIOD_SECONDS, _COUNTING_NS = 0.5, 20e6
_REST_RATIO = 50  # some vendors take 100 ms over a reading, in which no other probe is polled
_SHARES = {
    "utilization": "utilization",
    "tensor_cores": "tensor_core_share",
    "float32_units": "float32_share",
}
_HEALTH = "utilization", "tensor_core_share", "clock_mhz", "max_clock_mhz", "temperature_c"
_NAMED_OPERATORS = 3


class DeviceProbe(Probe):
    loss = "the device's utilization, clock and counters are not read"

    def __init__(
        self, training: Training, recorder: Recorder, warn: Callable[[str, Exception], None]
    ) -> None:
        self._training, self._recorder, self._warn = training, recorder, warn
        self.stop()
        training.on_step.append(self._after_step)

    def start(self) -> None:
        self._is_on = True

    def stop(self) -> None:
        self._is_on, self._sensed, self._counted = False, 0, 0
        self._totals: dict[str, float] = {}

    def after_fork(self) -> None:
        self._sensed, self._counted, self._totals = 0, 0, {}

    def poll(self) -> float:
        if (timer := self._training.timer) is None:
            return _PERIOD_SECONDS
        began = now()
        if (report := timer.sensors()) == DeviceReport() and self._sensed:
            return _PERIOD_SECONDS * 10
        since, self._sensed = self._sensed, now()
        self._note(report)
        if since:
            shares = {gauge: getattr(report, name) or 0 for gauge, name in _SHARES.items()}
            shares |= {"shared": bool(report.other_processes), "others": report.others_utilization or 0}
            shares |= {"throttled": _withheld(report), "reported": 1}
            ns = self._sensed - since
            self._add(since + ns // 2, {gauge: share * ns for gauge, share in shares.items()})
        self._count(report)  # a plugin gives its counters with the rest
        return max(_PERIOD_SECONDS, (self._sensed - began) * _REST_RATIO / 1e9 * bool(since))

    def _after_step(self, _step: int) -> None:
        """On the training thread: another would hold the GIL while a stuck allocation holds the allocator."""
        if self._is_on and (timer := self._training.timer) and now() - self._counted >= _COUNTING_NS:
            try:
                self._count(timer.counters())
            except Exception as error:
                self._warn(self.loss, error)

    def _count(self, report: DeviceReport) -> None:
        operators, seconds = dict(report.cpu_fallbacks or {}), report.graph_compile_seconds
        found = {name: getattr(report, name) for name in ("syncs", "device_frees", "allocator_retries")}
        found |= {"graph_compiles": report.graph_compiles, "graph_compile_ns": seconds and seconds * 1e9}
        found["cpu_fallbacks"] = None if report.cpu_fallbacks is None else sum(operators.values())
        if totals := {name: total for name, total in found.items() if total is not None}:
            before, since, self._counted = self._totals, self._counted, now()
            self._totals = totals
            # The program may reset a counter.
            grown = {name: own - before[name] for name, own in totals.items() if own > before.get(name, own)}
            self._add((since + self._counted) // 2, grown)
        if operators:
            names = sorted(operators, key=operators.__getitem__, reverse=True)[:_NAMED_OPERATORS]
            self._recorder.facts["fallbacks"] = ", ".join(names)[:200]

    def _add(self, moment: int, gauges: dict[str, float]) -> None:
        if gauges := {name: value for name, value in gauges.items() if 0 < value < math.inf}:
            self._training.builder.readings.append((moment, gauges))

    def _note(self, report: DeviceReport) -> None:
        """A cause that has passed must still be named, so its facts stay."""
        health: dict[str, float | str] = {
            name: float(own)
            for name in _HEALTH
            if (own := getattr(report, name)) is not None and 0 <= own < 1e9
        }
        facts, why = self._recorder.facts, ", ".join(report.throttled or ())
        self._recorder.health = self._recorder.health | health | {"throttled": why}
        facts["float32_flops"] = report.float32_flops or 0
        if _withheld(report) and (why != "power" or facts.get("throttled", why) == why):
            facts |= {f"throttled_{name}": health[name] for name in _HEALTH[2:] if name in health}
            facts["throttled"] = why
        if report.other_processes:
            facts["other_processes"] = report.other_processes
            facts["knows_others"] = facts.get("knows_others") or int(report.others_utilization is not None)


def _withheld(report: DeviceReport) -> float:
    """The part of its highest clock that the device may not use. An idle one slows down by itself."""
    if not (report.throttled and report.clock_mhz and report.max_clock_mhz):
        return 0
    return max(1 - report.clock_mhz / report.max_clock_mhz, 0)
