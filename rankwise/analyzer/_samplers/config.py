"""Reads the curriculum of a DeepSpeed config, and the size of its batches."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from rankwise._common import config_file
from rankwise._common.errors import InputError
from rankwise._common.words import nearest, suggest
from rankwise.analyzer._samplers.index import SortedIndex
from rankwise.analyzer._samplers.pool import Criterion
from rankwise.analyzer._samplers.schedule import Count, CustomSchedule, Schedule, Settings, Strict, validated

_BLOCKS = "data_efficiency", "data_sampling", "curriculum_learning"
_MICRO, _ACCUMULATION = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


class _Sizes(BaseModel):
    train_batch_size: Count | None = None
    train_micro_batch_size_per_gpu: Count | None = None
    gradient_accumulation_steps: Count | None = None


class _Efficiency(Strict):
    enabled: bool = False  # DeepSpeed's sampler heeds only the innermost of the three
    seed: int = 1234
    data_sampling: Any = None
    data_routing: Any = None


class _Learning(Strict):
    enabled: bool = False
    data_cluster_path: Any = None
    curriculum_metrics: dict[str, Any] | None = None


class _Metric(Settings):
    index_to_sample_path: str | None = None
    index_to_metric_path: str | None = None
    clustering_type: Literal["schedule_based", "single_cluster"] = "schedule_based"


@dataclass(frozen=True)
class Curriculum:
    schedules: dict[str, Schedule]  # of all metrics, including those that select no samples
    criteria: list[Criterion]


class ConfigReader:
    def __init__(self, config: config_file.Config) -> None:
        self._place, whole = config_file.load(config, _BLOCKS[0], unique=lambda key: True)
        blocks: list[Any] = [whole]
        for depth, name in enumerate(_BLOCKS):
            outer = blocks[-1] if isinstance(blocks[-1], Mapping) else {}
            if not isinstance(outer.get(name), Mapping):
                near = nearest(name, {str(key) for key in outer} - {name}, cutoff=0.8)
                raise InputError(
                    f"{self._place} has no block {'.'.join(_BLOCKS[: depth + 1])}"
                    f"{f', though it has {near!r}' if near else ''}. "
                    f"A curriculum goes in {'.'.join(_BLOCKS)}."
                )
            blocks.append(outer[name])
        self._whole: Mapping[str, Any] = blocks[0]
        self.seed = validated(_Efficiency, blocks[1], f"{self._place}, in {_BLOCKS[0]}").seed
        learning = validated(_Learning, blocks[3], f"{self._place}, in {_BLOCKS[2]}")
        if not learning.enabled or not learning.curriculum_metrics:
            raise InputError(
                f'{self._place}: curriculum_learning needs "enabled": true and an entry in '
                "curriculum_metrics. To train without a curriculum, use torch's DistributedSampler."
            )
        self._metrics = learning.curriculum_metrics

    def sizes(self, ranks: int, batch_size: int | None, accumulation: int | None) -> tuple[int, int]:
        """A rank's batch size, and the batches in a step. Two of DeepSpeed's three sizes give the third."""
        given = {key: value for key, value in self._whole.items() if value != "auto"}
        arguments = {_MICRO: batch_size, _ACCUMULATION: accumulation}
        given |= {key: value for key, value in arguments.items() if value is not None}
        sizes = validated(_Sizes, given, self._place)
        total, micro, steps = (getattr(sizes, key) for key in _Sizes.model_fields)
        if total is None or (micro is None and steps is None):  # the third size cannot be worked out
            for key, argument in ((_MICRO, "batch_size"), (_ACCUMULATION, _ACCUMULATION)):
                if key not in given and key in self._whole:
                    raise InputError(f'{self._place}: {key} is "auto". Pass {argument} to from_config().')
        if total is None:
            if micro is None:
                raise InputError(f"{self._place} has no {_MICRO}. Pass batch_size to from_config().")
            return micro, steps or 1
        steps = steps or (total // (micro * ranks) if micro else 1) or 1
        micro = micro or total // (steps * ranks) or 1
        if total != micro * steps * ranks:
            raise InputError(
                f"{self._place}: train_batch_size is {total}, but {micro} samples in a batch, {steps} "
                f"batches in a step and {ranks} ranks make {micro * steps * ranks}. Correct or remove it."
            )
        return micro, steps

    def curriculum(self, custom: Mapping[str, CustomSchedule]) -> Curriculum:
        if not isinstance(custom, Mapping):
            raise InputError("With a config, custom_schedule is a dict from a metric's name to its function.")
        for name in custom.keys() - self._metrics.keys():
            raise InputError(f"{self._place} has no metric {name!r}. {suggest(name, self._metrics)}")
        schedules, criteria, others = {}, [], []
        for name, block in self._metrics.items():
            place = f"{self._place}, metric {name!r}"
            metric = validated(_Metric, block, place)
            schedules[name] = Schedule(metric, custom.get(name), place)
            if metric.clustering_type == "single_cluster":
                others.append(metric)
                continue
            by_value = metric.difficulty_type == "value"
            index = _index(metric, place, by_value)
            criteria.append(Criterion(index, schedules[name], None if by_value else metric.max_difficulty))
        if len(sizes := {len(criterion.index) for criterion in criteria}) > 1:
            raise InputError(
                f"{self._place}: one metric has {min(sizes):,} samples and another {max(sizes):,}. "
                "Analyze the same dataset for all of them."
            )
        if not criteria:  # every sample is admitted from the start, and an index says which there are
            place = f"{self._place}, whose metrics are all single_cluster"
            index, schedule = _index(others[0], place, with_values=False), next(iter(schedules.values()))
            criteria = [Criterion(index, schedule, whole=-math.inf)]
        return Curriculum(schedules, criteria)


def _index(metric: _Metric, place: str, with_values: bool) -> SortedIndex:
    paths = []
    for key in ("index_to_sample_path", "index_to_metric_path")[: 1 + with_values]:
        if not (path := getattr(metric, key)):
            raise InputError(f"{place}: {key} is missing. It names a pair of the analyzer's files.")
        paths.append(Path(path).expanduser())
    try:
        return SortedIndex(*paths)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{place}: there is no {Path(error.filename).absolute()}. Run the analyzer, and give the "
            "paths of its files in index_to_sample_path and index_to_metric_path."
        ) from None
