"""Any other device that torch knows, such as npu or mlu: the base class, with torch's default backend."""

from rankwise.accelerator._common.errors import AcceleratorError
from rankwise.accelerator._interface.accelerator import Accelerator


class OtherAccelerator(Accelerator):
    def __init__(self, name: str) -> None:
        self.name = name

    def communication_backend_name(self) -> str:
        from rankwise.accelerator._torch import default_backend

        backend = default_backend(self.name)
        if backend is None:
            raise AcceleratorError(
                f"torch has no communication backend for the {self.name} device. Import the vendor's package "
                "that registers one, or name it with init_distributed(dist_backend=...)."
            )
        return backend
