"""Synthetic jobs with one planted cause of slowness. Its true cost comes from simulating the mended job."""

from dataclasses import dataclass, replace

import numpy as np

from rankwise.logging._model.profile import lengths_of
from support.synthetic import Plan, random_plan, simulate

CAUSES = (
    "input",
    "compute",
    "code",
    "gc",
    "cpu",
    "every loader",
    "stage",
    "imbalance",
    "communication",
    "link",
)


@dataclass(frozen=True)
class Planted:
    logs: list
    cause: str
    ranks: tuple
    cost: float


def healthy_plan(seed, size):
    """It loses at most a few percent to noise, even among a thousand ranks."""
    plan = random_plan(seed, size)
    quiet = {"noise": plan.noise / 5, "spread": plan.spread / 2, "stalls": plan.stalls / max(size / 8, 1)}
    return replace(plan, **quiet, step_ms=max(plan.step_ms, 60), marks_steps=True, delays_in="input")


def step_ms(logs):
    rows = logs[0].profile.history[1:]
    return lengths_of(rows).sum() / rows["steps"].sum() / 1e6


def _slowed(plan: Plan, kind, amount, rank):
    """The plan with the cause, at a strength of `amount` steps, and the ranks where it lies."""
    ms, everyone = amount * plan.step_ms, tuple(range(plan.size))
    grid = np.arange(plan.size).reshape(plan.data, plan.pipeline, plan.tensor)
    if kind == "every loader":
        return replace(plan, delays=dict.fromkeys(everyone, lambda _: ms)), everyone
    if kind == "code":
        return replace(plan, delays={rank: lambda step: 20 * ms * (step % 20 == 10)}, delays_in="other"), (
            rank,
        )
    if kind == "stage":  # work moves from the other stages to the last
        work = (*[1 - amount / (plan.pipeline - 1)] * (plan.pipeline - 1), 1 + amount)
        return replace(plan, stage_work=work), tuple(sorted(grid[:, -1].ravel().tolist()))
    if kind == "imbalance":
        return replace(plan, noise=amount, noise_is_data=True), everyone
    if kind == "communication":
        return replace(plan, transfer=amount), everyone
    if kind == "link":
        return replace(plan, slow_link=1 + amount / plan.transfer), tuple(grid[:, 0, 0].tolist())
    phase = {"compute": "backward", "cpu": "backward_without_core"}.get(kind, kind)
    return replace(plan, delays={rank: lambda _: ms}, delays_in=phase), (rank,)


def plant(kind, seed, size, cost=0.1):
    """None if the job's layout cannot have that cause at that cost."""
    plan = healthy_plan(seed, size)
    if (kind == "stage" and plan.pipeline == 1) or (
        kind in ("imbalance", "communication", "link") and plan.data == 1
    ):
        return None
    if kind == "link" and plan.data == size:
        return None
    if kind == "compute" and size == plan.pipeline:  # with one rank to a stage, that is a heavy stage
        return None
    if kind == "code":  # stops of under a second in all are not reported
        plan = replace(plan, step_ms=max(plan.step_ms, 300))
    mended = replace(plan, transfer=0) if kind == "communication" else plan
    best, amount, rank = step_ms(simulate(mended)), cost, int(np.random.default_rng(seed).integers(size))
    for _ in range(6):
        slowed, ranks = _slowed(plan, kind, amount, rank)
        logs = simulate(slowed)
        true_cost = 1 - best / step_ms(logs)
        if abs(true_cost - cost) < cost / 20:
            return Planted(logs, "input" if kind == "every loader" else kind, ranks, true_cost)
        amount *= np.clip(cost / max(true_cost, 1e-3), 0.4, 2.5)
    return None
