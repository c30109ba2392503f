"""Batches that begin with the easiest samples, and admit harder ones on a schedule."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rankwise._common.config_file import Config
from rankwise._common.errors import InputError
from rankwise.analyzer._arguments import whole_number
from rankwise.analyzer._samplers.base import SAMPLES_AT_ONCE, ResumableSampler
from rankwise.analyzer._samplers.config import ConfigReader, Curriculum
from rankwise.analyzer._samplers.index import Path, SortedIndex
from rankwise.analyzer._samplers.pool import Criterion, Pool
from rankwise.analyzer._samplers.schedule import CustomSchedule, Schedule, Settings, validated


class CurriculumSampler(ResumableSampler):
    """A batch sampler that draws each step's samples at random from those that are easy enough by then.

    `metric_name` is a metric in the analyzer's `save_path`, on which a lower value is easier. A difficulty is
    a `"value"` of that metric or a `"percentile"`, as `difficulty_type` says. The schedule's arguments are
    DeepSpeed's, and count optimizer steps of `gradient_accumulation_steps` batches. The count goes on from
    epoch to epoch. An epoch has as many whole steps as the dataset would fill.

    The batches are shared among the ranks of `group`, by default all ranks. `rank` and `num_replicas` can be
    given in its place.
    """

    def __init__(
        self,
        save_path: Path,
        metric_name: str,
        batch_size: int,
        *,
        difficulty_type: str,
        min_difficulty: float,
        max_difficulty: float,
        schedule_type: str = "fixed_linear",
        schedule_config: Mapping[str, Any] | None = None,
        custom_schedule: CustomSchedule | None = None,
        gradient_accumulation_steps: int = 1,
        seed: int = 0,
        group: Any = None,
        rank: int | None = None,
        num_replicas: int | None = None,
    ) -> None:
        super().__init__(seed, group, rank, num_replicas)
        place = f"The curriculum of {metric_name!r}"
        given = {
            "difficulty_type": difficulty_type,
            "min_difficulty": min_difficulty,
            "max_difficulty": max_difficulty,
            "schedule_type": schedule_type,
            "schedule_config": schedule_config,
        }
        settings = validated(Settings, given, place)
        whole = 100 if settings.difficulty_type == "percentile" else None
        if whole and not 1 < settings.max_difficulty <= whole:
            raise InputError(f"{place}: max_difficulty is {max_difficulty}; expected a percentile up to 100.")
        schedule = Schedule(settings, custom_schedule, place)
        criterion = Criterion(SortedIndex.of(save_path, metric_name), schedule, whole)
        self._set_up(
            Curriculum({metric_name: schedule}, [criterion]), batch_size, gradient_accumulation_steps
        )

    @classmethod
    def from_config(
        cls,
        config: Config,
        *,
        batch_size: int | None = None,
        gradient_accumulation_steps: int | None = None,
        custom_schedule: Mapping[str, CustomSchedule] | None = None,
        group: Any = None,
        rank: int | None = None,
        num_replicas: int | None = None,
    ) -> "CurriculumSampler":
        """The sampler for `data_efficiency.data_sampling.curriculum_learning` in a DeepSpeed config.

        `config` is a dict, a file's path or base64. It also gives the seed and, unless they are passed here,
        the sizes. `custom_schedule` holds a function for each metric whose `schedule_type` is `custom`.
        """
        reader, sampler = ConfigReader(config), cls.__new__(cls)
        ResumableSampler.__init__(sampler, reader.seed, group, rank, num_replicas)
        sizes = reader.sizes(sampler.num_replicas, batch_size, gradient_accumulation_steps)
        sampler._set_up(reader.curriculum(custom_schedule or {}), *sizes)
        return sampler

    def _set_up(self, curriculum: Curriculum, batch_size: int, accumulation: int) -> None:
        self._curriculum = curriculum
        self._batch_size = whole_number("batch_size", batch_size)
        self._accumulation = whole_number("gradient_accumulation_steps", accumulation)
        self._step_size = self._batch_size * self._accumulation * self.num_replicas
        self._samples = len(curriculum.criteria[0].index)
        self._epoch_steps = self._samples // self._step_size
        if not self._epoch_steps:
            raise InputError(
                f"{self._samples:,} samples do not fill one step, which takes {self._step_size:,} over all "
                "ranks. Lower the batch size or gradient_accumulation_steps."
            )
        self._pool = self._new_pool()

    def difficulties(self, step: int) -> dict[str, float]:
        """Each metric's difficulty in an optimizer step. The first step of training is 1."""
        step = whole_number("step", step)
        return {name: schedule(step) for name, schedule in self._curriculum.schedules.items()}

    def __len__(self) -> int:
        return self._epoch_steps * self._accumulation

    def _settings(self) -> dict[str, Any]:
        return {
            "batch_size": self._batch_size,
            "gradient_accumulation_steps": self._accumulation,
            "samples": self._samples,
            "index_checksum": [criterion.index.checksum() for criterion in self._curriculum.criteria],
        }

    def _new_pool(self) -> Pool:
        return Pool(self._curriculum.criteria, self._step_size, self._epoch_steps, self.seed)

    def _batches(self, epoch: int, first: int) -> Iterator[list[int]]:
        """Here the batches are numbered from the start of training."""
        number, size = epoch * len(self) + first, self._batch_size
        while number < (epoch + 1) * len(self):
            step = number // self._accumulation
            if step < self._pool.steps.start:
                self._pool = self._new_pool()
            self._pool.advance(step)
            start, stop = (
                edge * self._accumulation for edge in (self._pool.steps.start, self._pool.steps.stop)
            )
            numbers = np.arange(number, min(stop, number + max(1, SAMPLES_AT_ONCE // size)))
            draws = ((numbers - start) * self.num_replicas + self.rank)[:, None] * size + np.arange(size)
            yield from self._pool.ids(draws.ravel()).reshape(-1, size).tolist()
            number += len(numbers)
