"""The two public analyzers. Each turns its arguments into an `AnalysisSpec` for the same map and reduce."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

import rankwise.comm as dist
from rankwise._common.errors import InputError
from rankwise.accelerator import get_accelerator
from rankwise.analyzer import _arguments
from rankwise.analyzer._arguments import whole_number
from rankwise.analyzer._distributed.communicator import Communicator
from rankwise.analyzer._distributed.progress import track_progress
from rankwise.analyzer._map import parts
from rankwise.analyzer._map.workers import map_threads
from rankwise.analyzer._model.scores import merge
from rankwise.analyzer._model.spec import AnalysisSpec, Hooks
from rankwise.analyzer._reduce.output import FileVariant, reduce
from rankwise.analyzer._storage.staging import check_writable

_PLAIN = FileVariant(ties_by_id=False, narrow_ids=False, documents=3)
_DISTRIBUTED = FileVariant(ties_by_id=True, narrow_ids=True, documents=2)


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
        _make_spec(self, 0, 1)  # check the arguments now
        if not dist.is_initialized():
            dist.init_distributed()
        self.device = get_accelerator().communication_device_name() if device is None else device
        comm = _communicator(comm_group, self.device)
        overridden = comm_group is not None
        self.worker_id = comm.rank if overridden or worker_id is None else worker_id
        self.num_workers = comm.size if overridden or num_workers is None else num_workers

    def run_map_reduce(self) -> None:
        """Analyze the dataset. Every rank calls it, and returns once the files are in place."""
        comm = _communicator(self.comm_group, self.device)
        with comm.propagate_errors():
            spec = _make_spec(self, self.worker_id, self.num_workers)
        _check_ranks_agree(spec, comm, writes=comm.is_root)
        _map_reduce(spec, comm, _DISTRIBUTED)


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
        if num_workers is None:  # the process group may not exist yet
            self._plan(0, 1)
        else:
            self._plan(worker_id or 0, num_workers)

    def run_map(self) -> None:
        """Score this worker's shard, and save it as part files. It needs no process group."""
        spec = self._plan(*self._place(*_rank_and_world_size()))
        _check_folders(spec)
        self._map_to_parts(spec, Communicator())

    def run_reduce(self) -> None:
        """Turn the part files of all workers into the output. It needs no process group."""
        workers = _rank_and_world_size()[1] if self.num_workers is None else self.num_workers
        self._reduce_parts(self._plan(0, workers))

    def run_map_reduce(self, comm_group: Any = None) -> None:
        """Analyze the dataset. Every rank of the group calls it, and returns once the files are in place."""
        if not dist.is_initialized() and self._place(*_rank_and_world_size())[1] > 1:
            dist.init_distributed()
        comm = Communicator()
        if dist.is_initialized():
            comm = _communicator(comm_group, get_accelerator().communication_device_name())
        with comm.propagate_errors():
            spec = self._plan(*self._place(comm.rank, comm.size))
        customized = bool(spec.hooks) or self.custom_reduce is not None
        through_parts = any(comm.all_gather(customized or len(self._threads(spec)) < spec.threads))
        _check_ranks_agree(spec, comm, writes=comm.is_root or through_parts)
        if not through_parts:
            _map_reduce(spec, comm, _PLAIN)
            return
        self._map_to_parts(spec, comm)
        with comm.propagate_errors(barrier=True):
            if comm.is_root:
                self._reduce_parts(spec)

    def _place(self, rank: int, size: int) -> tuple[int, int]:
        """`worker_id` and `num_workers`, which default to the rank and the world size."""
        workers = size if self.num_workers is None else self.num_workers
        if self.worker_id is not None:
            return self.worker_id, workers
        return 0 if workers == 1 else rank, workers

    def _plan(self, worker: int, workers: int) -> AnalysisSpec:
        for name in ("custom_map_init", "custom_map_update", "custom_map_finalize", "custom_reduce"):
            _arguments.check_callable(name, getattr(self, name))
        hooks = Hooks(self.custom_map_init, self.custom_map_update, self.custom_map_finalize)
        if hooks.init is not None and hooks.update is None:
            raise InputError(
                "custom_map_init makes a state of your own, so it needs a custom_map_update to fill it."
            )
        whole_number("num_threads_reduce", self.num_threads_reduce)
        spec = _make_spec(self, worker, workers, self.metric_dtypes, hooks)
        self._threads(spec)  # checks specific_threads
        return spec

    def _threads(self, spec: AnalysisSpec) -> list[int]:
        chosen = _arguments.as_list("specific_threads", self.specific_threads)
        if spec.threads == 1 or not chosen:
            return list(range(spec.threads))
        return sorted({whole_number("Each of specific_threads", each, 0, spec.threads) for each in chosen})

    def _map_to_parts(self, spec: AnalysisSpec, comm: Communicator) -> None:
        threads, shards = self._threads(spec), spec.shards(spec.worker)
        total = sum(comm.all_gather(sum(len(shards[thread]) for thread in threads)))
        with comm.propagate_errors(barrier=True), parts.renewing(spec, threads):
            with track_progress(comm, total) as report:
                scores = map_threads(spec, threads, report)
            parts.save(spec, dict(zip(threads, scores, strict=True)))

    def _reduce_parts(self, spec: AnalysisSpec) -> None:
        if self.custom_reduce is None:
            parts.check(spec)
            _check_folders(spec)
            reduce(spec, Communicator(), _PLAIN, lambda metric: parts.load(spec, metric))
            return
        names, types = [metric.name for metric in spec.metrics], [metric.type for metric in spec.metrics]
        self.custom_reduce(
            spec.dataset, names, types, spec.save_path, spec.workers, spec.threads, self.num_threads_reduce
        )


def _make_spec(
    given: DataAnalyzer | DistributedDataAnalyzer,
    worker: int,
    workers: int,
    dtypes: Sequence[Any] = (),
    hooks: Hooks | None = None,
) -> AnalysisSpec:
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
    return AnalysisSpec(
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


def _rank_and_world_size() -> tuple[int, int]:
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return dist.get_world_rank_from_launcher(), dist.get_world_size_from_launcher()


def _communicator(group: Any, device: str | torch.device) -> Communicator:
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
    return Communicator(rank, dist.get_world_size(group), group, device)


def _check_folders(spec: AnalysisSpec) -> None:
    for metric in spec.metrics:
        check_writable(spec.folder(metric))


def _check_ranks_agree(spec: AnalysisSpec, comm: Communicator, *, writes: bool) -> None:
    """Raise on every rank unless all have the same dataset size and metrics."""
    with comm.propagate_errors():
        if (spec.worker, spec.workers) != (comm.rank, comm.size):
            raise InputError(
                f"This process has worker_id={spec.worker} and num_workers={spec.workers}, but is rank "
                f"{comm.rank} of {comm.size}. Leave both out, or start one rank for each worker."
            )
        if writes:
            _check_folders(spec)
    plans = comm.all_gather(f"{spec.size} samples and the metrics { {m.name: m.type for m in spec.metrics} }")
    for rank, plan in enumerate(plans):
        if plan != plans[0]:
            raise InputError(
                f"Rank 0 has {plans[0]}, but rank {rank} has {plan}. "
                "Give every rank the whole dataset and the same metrics."
            )


def _map_reduce(spec: AnalysisSpec, comm: Communicator, variant: FileVariant) -> None:
    with track_progress(comm, spec.size) as report:
        scores = merge(map_threads(spec, range(spec.threads), report))
    reduce(spec, comm, variant, lambda metric: scores.pop(metric.name, None))
