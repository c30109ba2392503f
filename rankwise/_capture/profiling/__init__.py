"""Profiles the steps that `RANKWISE_PROFILE_STEPS` names into the run's folder."""

from rankwise._capture.profiling.probe import Profiling

__all__ = ["Profiling"]
