"""One root cause of a hang or a wrong result."""

from dataclasses import dataclass
from typing import Any, Literal

from rankwise.logging._model.job import Job


@dataclass(frozen=True)
class Problem:
    kind: Literal["missing", "mismatch", "deadlock", "device"]
    ranks: tuple[int, ...]
    """Those at fault."""
    op: str
    message: str

    def as_dict(self, job: Job) -> dict[str, Any]:
        """With the stacks of the ranks at fault, each distinct one once."""
        stacks: dict[tuple[str, ...], list[int]] = {}
        for rank in self.ranks:
            if rank in job.positions and (stack := job.logs[job.positions[rank]].stack):
                stacks.setdefault(stack, []).append(rank)
        return {
            "kind": self.kind,
            "ranks": list(self.ranks),
            "op": self.op,
            "message": self.message,
            "stacks": [{"ranks": ranks, "frames": list(stack)} for stack, ranks in stacks.items()],
        }
