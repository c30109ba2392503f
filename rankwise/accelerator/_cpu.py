"""The CPU. Its device module is `_host.Host`, which a plugin whose `name` is `cpu` gets too."""

from rankwise.accelerator._base import Accelerator


class CpuAccelerator(Accelerator):
    name = "cpu"

    def communication_backend_name(self) -> str:
        return "gloo"

    def export_envs(self) -> list[str]:
        return ["GLOO"]
