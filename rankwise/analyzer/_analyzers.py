"""The two public analyzers. Each turns its arguments into a job for the one map and the one reduce."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

import rankwise.comm as dist
from rankwise._errors import InputError
from rankwise.accelerator import get_accelerator
from rankwise.analyzer import _arguments
from rankwise.analyzer._arguments import whole_number
from rankwise.analyzer._distributed.communicator import Team
from rankwise.analyzer._distributed.progress import following
from rankwise.analyzer._map import parts
from rankwise.analyzer._map.workers import map_threads
from rankwise.analyzer._model.scores import merge
from rankwise.analyzer._model.spec import Hooks, Job
from rankwise.analyzer._reduce.output import Dialect, reduce
from rankwise.analyzer._storage.staging import check_writable

_PLAIN = Dialect(ties_by_id=False, narrow_ids=False, documents=3)
_DISTRIBUTED = Dialect(ties_by_id=True, narrow_ids=True, documents=2)


class DistributedDataAnalyzer:
    """Scores a dataset on all ranks of a job, sorts the samples across them, and writes on the first.

    `metric_names`, `metric_functions` and `metric_types` have one entry for each metric. A function takes a
    batch. Its type is `"single_value_per_sample"` or `"accumulate_value_over_samples"`. `num_threads` is the
    number of processes that each rank maps with. The constructor starts `rankwise.comm` if need be.
    """

    def __init__(
        self,
        dataset: Any,
        num_workers: int | None = None,
        num_threads: int | None = 1,
        worker_id: int | None = None,
        batch_size: int = 1,
        metric_names: Sequence[str] = (),
        metric_functions: Sequence[Callable[[Any], Any]] = (),
        metric_types: Sequence[str] = (),
        save_path: str | os.PathLike[str] = "./",
        collate_fn: Callable[[list[Any]], Any] | None = None,
        device: str | torch.device | None = None,
        comm_group: Any = None,
        sample_indices: Any = None,
    ) -> None:
        self.dataset, self.batch_size, self.collate_fn = dataset, batch_size, collate_fn
        self.metric_names, self.metric_functions = metric_names, metric_functions
        self.metric_types = metric_types
        self.num_threads = 1 if num_threads in (0, None) else num_threads
        self.save_path, self.sample_indices, self.comm_group = save_path, sample_indices, comm_group
        _job_of(self, 0, 1)
        if not dist.is_initialized():
            dist.init_distributed()
        self.device = get_accelerator()._communication_device() if device is None else device
        team = _team(comm_group, self.device)
        overridden = comm_group is not None
        self.worker_id = team.rank if overridden or worker_id is None else worker_id
        self.num_workers = team.size if overridden or num_workers is None else num_workers

    def run_map_reduce(self) -> None:
        """Analyze the dataset. Every rank calls it, and returns once the files are in place."""
        team = _team(self.comm_group, self.device)
        with team.telling():
            job = _job_of(self, self.worker_id, self.num_workers)
        _agree(job, team, writes=team.writes)
        _map_reduce(job, team, _DISTRIBUTED)


class DataAnalyzer:
    """Scores a dataset in workers that need not run at the same time, or in one process alone.

    Each worker calls `run_map()`, and then one calls `run_reduce()`. The ranks of a job can call
    `run_map_reduce()` instead. The arguments are those of `DistributedDataAnalyzer`, and the custom hooks.
    """

    def __init__(
        self,
        dataset: Any,
        num_workers: int | None = None,
        worker_id: int | None = None,
        num_threads: int = 1,
        num_threads_reduce: int = 1,
        specific_threads: Sequence[int] = (),
        batch_size: int = 1,
        metric_names: Sequence[str] = (),
        metric_functions: Sequence[Callable[[Any], Any]] = (),
        metric_types: Sequence[str] = (),
        metric_dtypes: Sequence[Any] = (),
        save_path: str | os.PathLike[str] = "./",
        collate_fn: Callable[[list[Any]], Any] | None = None,
        custom_map_init: Callable[..., Any] | None = None,
        custom_map_update: Callable[..., Any] | None = None,
        custom_map_finalize: Callable[..., Any] | None = None,
        custom_reduce: Callable[..., Any] | None = None,
        sample_indices: Any = None,
    ) -> None:
        self.dataset, self.batch_size, self.collate_fn = dataset, batch_size, collate_fn
        self.metric_names, self.metric_functions = metric_names, metric_functions
        self.metric_types, self.metric_dtypes = metric_types, metric_dtypes
        self.num_workers, self.worker_id, self.num_threads = num_workers, worker_id, num_threads
        self.num_threads_reduce, self.specific_threads = num_threads_reduce, specific_threads
        self.save_path, self.sample_indices = save_path, sample_indices
        self.custom_map_init, self.custom_map_update = custom_map_init, custom_map_update
        self.custom_map_finalize, self.custom_reduce = custom_map_finalize, custom_reduce
        if num_workers is None:  # the job may not have started yet
            self._plan(0, 1)
        else:
            self._plan(worker_id or 0, num_workers)

    def run_map(self) -> None:
        """Score this worker's share, and save it as part files. It needs no process group."""
        job = self._plan(*self._place(*_place_in_job()))
        _check_folders(job)
        self._map_to_parts(job, Team())

    def run_reduce(self) -> None:
        """Turn the part files of all workers into the output. It needs no process group."""
        self._reduce_parts(
            self._plan(0, _place_in_job()[1] if self.num_workers is None else self.num_workers)
        )

    def run_map_reduce(self, comm_group: Any = None) -> None:
        """Analyze the dataset. Every rank of the group calls it, and returns once the files are in place."""
        if not dist.is_initialized() and self._place(*_place_in_job())[1] > 1:
            dist.init_distributed()
        team = (
            _team(comm_group, get_accelerator()._communication_device()) if dist.is_initialized() else Team()
        )
        with team.telling():
            job = self._plan(*self._place(team.rank, team.size))
        through_parts = (
            bool(job.hooks) or self.custom_reduce is not None or len(self._threads(job)) < job.threads
        )
        through_parts = any(team.share(through_parts))
        _agree(job, team, writes=team.writes or through_parts)
        if not through_parts:
            _map_reduce(job, team, _PLAIN)
            return
        self._map_to_parts(job, team)
        with team.together():
            if team.writes:
                self._reduce_parts(job)

    def _place(self, rank: int, size: int) -> tuple[int, int]:
        workers = size if self.num_workers is None else self.num_workers
        if self.worker_id is not None:
            return self.worker_id, workers
        return 0 if workers == 1 else rank, workers

    def _plan(self, worker: int, workers: int) -> Job:
        for name in ("custom_map_init", "custom_map_update", "custom_map_finalize", "custom_reduce"):
            _arguments.check_callable(name, getattr(self, name))
        hooks = Hooks(self.custom_map_init, self.custom_map_update, self.custom_map_finalize)
        if hooks.init is not None and hooks.update is None:
            raise InputError(
                "custom_map_init makes a state of your own, so it needs a custom_map_update to fill it."
            )
        whole_number("num_threads_reduce", self.num_threads_reduce)
        job = _job_of(self, worker, workers, self.metric_dtypes, hooks)
        self._threads(job)
        return job

    def _threads(self, job: Job) -> list[int]:
        chosen = _arguments.as_list("specific_threads", self.specific_threads)
        if job.threads == 1 or not chosen:
            return list(range(job.threads))
        return sorted({whole_number("Each of specific_threads", thread, 0, job.threads) for thread in chosen})

    def _map_to_parts(self, job: Job, team: Team) -> None:
        threads, shares = self._threads(job), job.shares(job.worker)
        with following(team, sum(team.share(sum(len(shares[thread]) for thread in threads)))) as report:
            scores = map_threads(job, threads, report)
        with team.together():
            parts.save(job, dict(zip(threads, scores, strict=True)))

    def _reduce_parts(self, job: Job) -> None:
        if self.custom_reduce is None:
            parts.check(job)
            _check_folders(job)
            reduce(job, Team(), _PLAIN, lambda metric: parts.load(job, metric))
            return
        names, types = [metric.name for metric in job.metrics], [metric.type for metric in job.metrics]
        self.custom_reduce(
            job.dataset, names, types, job.save_path, job.workers, job.threads, self.num_threads_reduce
        )


def _job_of(
    given: DataAnalyzer | DistributedDataAnalyzer,
    worker: int,
    workers: int,
    dtypes: Sequence[Any] = (),
    hooks: Hooks | None = None,
) -> Job:
    """Check the attributes as they are now, since a program may change them between runs."""
    metrics = _arguments.metrics(given.metric_names, given.metric_functions, given.metric_types, dtypes)
    if not metrics and not hooks:
        raise InputError(
            "There is no metric to compute. Give metric_names, metric_functions and metric_types."
        )
    if not isinstance(given.save_path, str | os.PathLike):
        raise InputError(f"save_path must be the path of a folder, not {given.save_path!r}.")
    _arguments.check_callable("collate_fn", given.collate_fn)
    size, workers = _arguments.dataset_size(given.dataset), whole_number("num_workers", workers)
    return Job(
        dataset=given.dataset,
        size=size,
        metrics=metrics,
        batch_size=whole_number("batch_size", given.batch_size),
        collate_fn=given.collate_fn,
        sample_ids=_arguments.sample_ids(given.sample_indices, size),
        save_path=given.save_path,
        worker=whole_number(f"With num_workers={workers}, worker_id", worker, 0, workers),
        workers=workers,
        threads=whole_number("num_threads", given.num_threads),
        hooks=hooks or Hooks(),
    )


def _place_in_job() -> tuple[int, int]:
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return dist.get_world_rank_from_launcher(), dist.get_world_size_from_launcher()


def _team(group: Any, device: str | torch.device) -> Team:
    rank = dist.get_rank(group)
    if rank < 0:
        raise InputError(
            f"Rank {dist.get_rank()} is not in comm_group. Run the analyzer on its members only."
        )
    try:
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(
            f"device={device!r} cannot be used: {error}. Leave it out to use the accelerator's."
        ) from None
    return Team(rank, dist.get_world_size(group), group, device)


def _check_folders(job: Job) -> None:
    for metric in job.metrics:
        check_writable(job.folder(metric))


def _agree(job: Job, team: Team, *, writes: bool) -> None:
    """Raise on every rank unless all have the same analysis in mind."""
    with team.telling():
        if (job.worker, job.workers) != (team.rank, team.size):
            raise InputError(
                f"This process has worker_id={job.worker} and num_workers={job.workers}, but is rank "
                f"{team.rank} of {team.size}. Leave both out, or start one rank for each worker."
            )
        if writes:
            _check_folders(job)
    plans = team.share(f"{job.size} samples and the metrics { {m.name: m.type for m in job.metrics} }")
    for rank, plan in enumerate(plans):
        if plan != plans[0]:
            raise InputError(
                f"Rank 0 has {plans[0]}, but rank {rank} has {plan}. "
                "Give every rank the whole dataset and the same metrics."
            )


def _map_reduce(job: Job, team: Team, dialect: Dialect) -> None:
    with following(team, job.size) as report:
        scores = merge(map_threads(job, range(job.threads), report))
    reduce(job, team, dialect, lambda metric: scores.pop(metric.name, None))
