"""The part of `Accelerator` that finds a device, binds a process to it and describes its backend."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rankwise.accelerator._common.backends import GLOO, Limits
from rankwise.accelerator._common.errors import AcceleratorError, summarize
from rankwise.accelerator._common.readings import Figures, available
from rankwise.accelerator._common.report import DeviceReport
from rankwise.accelerator._common.variable import request
from rankwise.accelerator._common.visible import entries, narrow, shared_by_torchrun

if TYPE_CHECKING:
    import torch


class Device(ABC):
    """Loading, counting, choosing and binding. It has no `__init__`, so that a plugin need not call one."""

    name: str
    """torch's device type."""

    _requested_by = ""
    """How the user named this accelerator, for the error that says it is absent."""

    _remedy = "Install the vendor's driver and its package for torch"

    _for_one_process = False
    """Whether a job on this accelerator can have only one rank."""

    _limits: Limits | None = None
    """What the backend of `communication_backend_name()` can do; None if that is not known."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {self.name!r}>"

    @abstractmethod
    def communication_backend_name(self) -> str:
        """The `torch.distributed` backend that moves this device's tensors."""

    @property
    def _is_cpu(self) -> bool:
        """Whether this is the host: one synchronous device, which any number of ranks share."""
        return self.name == "cpu"

    def _load(self) -> Any:
        """Import what the device needs and return its counterpart of `torch.cuda`."""
        if self._is_cpu:
            from rankwise.accelerator._common.cpu_module import CpuModule

            return CpuModule()  # torch.cpu has no timing, generator or memory figures
        import torch

        module = getattr(torch, self.name, None)
        if module is None:
            raise AcceleratorError(f"torch {torch.__version__} has no device module torch.{self.name}")
        return module

    def _count(self, module: Any) -> int:
        return int(module.device_count()) if module.is_available() else 0

    def _why_no_devices(self) -> str:
        lists = "".join(f", with {name}={value!r}" for name, value in self._visible_lists().items())
        return f"torch.{self.name} finds no device{lists}"

    def _visible_lists(self) -> dict[str, str]:
        return {name: os.environ[name] for name in self.visible_devices_envs() if name in os.environ}

    @cached_property
    def _loaded(self) -> tuple[Any, str]:
        """The device module, or else why there is none. A failed import is not tried again."""
        try:
            return self._load(), ""
        except (Exception, SystemExit) as error:  # some vendors' imports call sys.exit()
            return None, summarize(error)

    def _probe(self) -> tuple[int, str]:
        """How many devices there are, and if none, why."""
        module, failure = self._loaded
        if module is None:
            return 0, failure
        try:
            count = self._count(module)
        except Exception as error:
            return 0, f"asking for devices failed with {summarize(error)}"
        return count, "" if count else self._why_no_devices()

    def _why_absent(self) -> str:
        """Empty if the accelerator can be used."""
        return "" if self.is_available() else self._probe()[1] or "its is_available() is false"

    def _why_passed_over(self) -> str:
        """Why detection must not choose this accelerator although it has a device. Empty if it may."""
        return ""

    def _deserves_notice(self) -> bool:
        """Whether to warn when detection skips this accelerator, because the user probably expected it."""
        return bool(self._why_passed_over()) and self.is_available()

    def _is_installed(self) -> bool:
        """Whether the host has this device's software, so that a user would ask why it was not chosen."""
        return False

    @cached_property
    def _module(self) -> Any:
        """The device module. It raises unless the device can be used."""
        if reason := self._why_absent() or self._loaded[1]:
            asked = f"{self._requested_by} asks for" if self._requested_by else "This needs"
            raise AcceleratorError(
                f"{asked} the {self.name} device, but {reason}. {self._remedy}, "
                f"or set {request()[0]}=cpu to run without it."
            )
        self._prepare()
        return self._loaded[0]

    def _require(self) -> Any:
        """Raise unless the device can be used."""
        return self._module

    def _prepare(self) -> None:  # noqa: B027
        """Import optional extensions. This runs when the device is first needed."""

    def _notes(self) -> list[str]:
        """What `rankwise doctor` should add about this accelerator."""
        return []

    def device_report(self, device_index: int | None = None) -> DeviceReport:
        """How busy the device is, its clocks, who else uses it, and its counters, as far as its vendor tells.

        It neither starts the device nor waits for it. The logger calls it about twice a second, on a thread
        of its own.
        """
        self._require()
        return DeviceReport(**self._sensors_or_none(device_index), **self._counters(device_index))

    def _report_sensors(self, device_index: int | None) -> DeviceReport:
        """For the logger, which reads the built-in devices' counters on the training thread instead."""
        if type(self).device_report is not Device.device_report:
            return self.device_report(device_index)
        return DeviceReport(**self._sensors_or_none(device_index))

    def _sensors_or_none(self, device_index: int | None) -> Figures:
        found: Figures = available(own=lambda: self._sensors(device_index)).get("own", {})
        return found

    def _sensors(self, device_index: int | None) -> Figures:
        """What the vendor's management library tells. If it cannot find the device, this may raise."""
        return {}

    def _counters(self, device_index: int | None) -> Figures:
        """What torch, or the vendor's bridge to it, has counted in this process."""
        return {}

    def _attribute(self, name: str) -> Any:
        try:
            return getattr(self._module, name)
        except AttributeError:
            raise AcceleratorError(
                f"The {self.name} device lacks this: torch.{self.name} has no {name}."
            ) from None

    def _call(self, name: str, device_index: int | None) -> Any:
        """Call a function of the device module whose one optional argument is the device."""
        return self._attribute(name)(*self._arguments(device_index))

    def _arguments(self, device_index: int | None) -> tuple[int, ...]:
        return () if device_index is None else (device_index,)

    def is_available(self) -> bool:
        """Whether at least one device can be used. Never raises."""
        return self.device_count() > 0

    def device_count(self) -> int:
        """The number of devices that this process can see; 0 if the hardware or its package is absent."""
        return self._probe()[0]

    def device_name(self, device_index: int | None = None) -> str:
        """A string for `tensor.to()`, such as `cuda` or `cuda:1`."""
        return self.name if device_index is None or self._is_cpu else f"{self.name}:{device_index}"

    def device(self, device_index: int | None = None) -> AbstractContextManager[Any]:
        """A context in which that device is the current one."""
        if not hasattr(self._module, "device") or device_index is None:
            return nullcontext()
        context: AbstractContextManager[Any] = self._module.device(device_index)
        return context

    def set_device(self, device_index: int) -> None:
        """Make that device the current one."""
        if hasattr(self._module, "set_device"):
            self._module.set_device(device_index)
        elif device_index != 0:
            raise AcceleratorError(f"There is one {self.name} device, so its index is 0, not {device_index}.")

    def current_device(self) -> int:
        """The index of the current device."""
        return int(self._module.current_device()) if hasattr(self._module, "current_device") else 0

    def current_device_name(self) -> str:
        """The current device, as a string for `tensor.to()`."""
        return self.device_name(self.current_device())

    def synchronize(self, device_index: int | None = None) -> None:
        """Wait until the device has done all the work queued on it."""
        self._call("synchronize", device_index)

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor lives on a device of this type."""
        return tensor.device.type == self.name

    def is_synchronized_device(self) -> bool:
        """Whether an operation has ended by the time that its call returns."""
        return self._is_cpu

    def use_host_timers(self) -> bool:
        """Whether the host's clock, rather than events, is the way to time this device."""
        return self.is_synchronized_device()

    def resolves_data_dependency(self) -> bool:
        """Whether the device orders work across streams without being told to."""
        return self.is_synchronized_device()

    def handles_memory_backpressure(self) -> bool:
        """Whether the host is kept from queueing more work than the device has memory for."""
        return self.is_synchronized_device()

    def export_envs(self) -> list[str]:
        """Prefixes of the variables that a launcher passes on to other hosts."""
        return ["GLOO"] if self._is_cpu else []

    def visible_devices_envs(self) -> list[str]:
        """The variables that list the devices which a process may use."""
        return []

    def set_visible_devices_envs(
        self, current_env: MutableMapping[str, str], local_accelerator_ids: Iterable[int | str]
    ) -> None:
        """Narrow `current_env` to these devices. Where it has a list already, a number is a place in it."""
        narrow(current_env, self.visible_devices_envs(), local_accelerator_ids)

    def bind_device(self, local_rank: int, local_size: int | None) -> None:
        """Give this process its device. `local_size` is the number of ranks on this host, if known."""
        self._require()
        count = self.device_count()
        # Slurm's --gpus-per-task, and wrappers like it, show each process its own device and no other.
        if self._is_cpu or (count == 1 and self._sees_own_device_only()):
            self.set_device(0)
            return
        self._check_enough(count, local_rank, local_size)
        self.set_device(local_rank)

    def _sees_own_device_only(self) -> bool:
        lists = self._visible_lists()
        if not lists:
            return not self.visible_devices_envs()
        # A longer list was meant for several ranks, and names devices that the host does not have.
        return any(len(entries(value)) == 1 for value in lists.values()) and not shared_by_torchrun(lists)

    def _slots(self) -> int | None:
        """How many ranks this host can run; None if there is no limit."""
        return None if self._is_cpu else self.device_count()

    def _check_enough(self, count: int, local_rank: int, local_size: int | None) -> None:
        ranks = max(local_rank + 1, local_size or 0)
        if ranks > count:
            lists = "".join(f" ({name}={value})" for name, value in self._visible_lists().items())
            raise AcceleratorError(
                f"This host runs {'' if local_size else 'at least '}{ranks} ranks, but local rank "
                f"{local_rank} sees only {count} {self.name} device{'' if count == 1 else 's'}{lists}. "
                f"Start at most {count} per host, make more devices visible, or set {request()[0]}=cpu."
            )

    def communication_device_name(self) -> str:
        """The device for the tensors that rankwise itself communicates, as a string for `tensor.to()`."""
        return self.current_device_name()

    def backend_limits(self, backend: str) -> Limits | None:
        """What that backend can do with this device's tensors. None means that it lacks nothing."""
        if backend == "gloo":
            return GLOO
        return self._limits if self._limits and backend == self.communication_backend_name() else None

    def process_group_options(self) -> dict[str, Any]:
        """Extra keywords for `init_process_group`, when it starts this accelerator's own backend."""
        return {}
