"""What a Gaudi card says of itself. `torch.hpu.utilization()` would read card 0, and then shut HLML down."""

from typing import Any

from rankwise.accelerator._common.readings import Figures, available, percent, reasons_in, started

_REASONS = {1: "power", 2: "temperature"}
_CLOCKS = 3, 0  # that of the tensor processors or, on the first generation, the chip's
_ON_CHIP = 0


def sensors(module: str) -> Figures:
    """Of the card with this module id or, if that is empty, of the host's only card."""
    if (hlml := started("pyhlml", "hlmlInit")) is None:
        return {}
    if (card := available(own=lambda: _card(hlml, module)).get("own")) is None:
        hlml.hlmlInit()  # the program may have shut it down
        card = _card(hlml, module)

    def utilization() -> float:
        rates = hlml.hlmlDeviceGetUtilizationRates(card)
        return percent(getattr(rates, "aip", rates))  # older releases give the number itself

    clocks = (
        available(
            clock_mhz=lambda kind=kind: float(hlml.hlmlDeviceGetClockInfo(card, kind)),  # type: ignore[misc]
            max_clock_mhz=lambda kind=kind: float(hlml.hlmlDeviceGetMaxClockInfo(card, kind)),  # type: ignore[misc]
        )
        for kind in _CLOCKS
    )
    return next(filter(None, clocks), {}) | available(
        utilization=utilization,
        temperature_c=lambda: float(hlml.hlmlDeviceGetTemperature(card, _ON_CHIP)),
        throttled=lambda: reasons_in(hlml.hlmlDeviceGetCurrentClocksThrottleReasons(card), _REASONS),
    )


def _card(hlml: Any, module: str) -> Any:
    cards = [hlml.hlmlDeviceGetHandleByIndex(index) for index in range(hlml.hlmlDeviceGetCount())]
    (card,) = [own for own in cards if not module or hlml.hlmlDeviceGetModuleID(own) == int(module)]
    return card
