"""The CPU. Its device module is `_host.Host`, which a plugin whose `name` is `cpu` gets too."""

from rankwise.accelerator._base import Accelerator
from rankwise.accelerator._limits import GLOO


class CpuAccelerator(Accelerator):
    name = "cpu"
    _limits = {"gloo": GLOO}  # noqa: RUF012

    def communication_backend_name(self) -> str:
        return "gloo"

    def export_envs(self) -> list[str]:
        return ["GLOO"]
