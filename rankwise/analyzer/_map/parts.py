"""Part files: the scores of one thread, kept on disk between `run_map` and `run_reduce`."""

import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from rankwise._errors import InputError, SetupError
from rankwise.analyzer._indexed import IndexedDataset
from rankwise.analyzer._map.hooks import ids_by_position
from rankwise.analyzer._map.mapper import column
from rankwise.analyzer._model.arrays import Array, DType
from rankwise.analyzer._model.errors import samples
from rankwise.analyzer._model.scores import Column, Scores, Total, merge
from rankwise.analyzer._model.spec import Job, Metric
from rankwise.analyzer._storage.names import BY_SAMPLE, ID_LISTS, IDS, SUM, is_part, prefix
from rankwise.analyzer._storage.staging import replacing
from rankwise.analyzer._storage.writer import sync, write_rows

_VERSION = 1
_LABEL = "part.json"


def save(job: Job, by_thread: Mapping[int, Scores]) -> None:
    """Write the parts of these threads of the job's own worker."""
    shares = job.shares(job.worker)
    parts = [
        (metric, thread, scores[metric.name])
        for thread, scores in by_thread.items()
        for metric in job.metrics
        if metric.name in scores
    ]
    with replacing(
        [_folder(job, metric, job.worker, thread) for metric, thread, _ in parts], is_part
    ) as drafts:
        for (metric, thread, score), draft in zip(parts, drafts, strict=True):
            if isinstance(score, Total):
                rows = score.words if score.words.dtype.kind == "f" else score.array()[None]
                write_rows(prefix(draft, metric.name, SUM), rows, _stored_type(metric, rows))
            else:
                values = score.values.array()
                write_rows(prefix(draft, metric.name, BY_SAMPLE), values, _stored_type(metric, values))
                if score.ids is not None:
                    write_rows(prefix(draft, metric.name, IDS), score.ids.array(), score.ids.array().dtype)
            (draft / _LABEL).write_text(json.dumps(_label(job, shares[thread])) + "\n")
            sync(draft / _LABEL)


def check(job: Job) -> None:
    """Raise unless every part is there and was made for this job, and warn if some look left over."""
    for metric in job.metrics:
        kind = BY_SAMPLE if metric.per_sample else SUM
        indexes = {
            folder: Path(f"{prefix(folder, metric.name, kind)}.idx") for folder, _ in _parts(job, metric)
        }
        if missing := [folder for folder, index in indexes.items() if not index.exists()]:
            raise SetupError(
                f"Metric {metric.name!r} lacks {len(missing)} of its {len(indexes)} parts in "
                f"{job.folder(metric)}: {_some(missing)}. Finish run_map() on those workers, with the same "
                "num_workers, num_threads and save_path. A custom map must write the parts, or come with a "
                "custom_reduce."
            )
        for folder, share in _parts(job, metric):
            _check_label(job, folder, share)
        output = Path(f"{prefix(job.folder(metric), metric.name, kind)}.idx")
        reduced = output.stat().st_mtime_ns if output.exists() else 0
        old = [folder for folder, index in indexes.items() if index.stat().st_mtime_ns <= reduced]
        if 0 < len(old) < len(indexes):
            logging.getLogger("rankwise").warning(
                "rankwise: some parts of metric %r are new since the last reduce, but not %s. "
                "If the dataset or the metric has changed, map those again.",
                metric.name,
                _some(old),
            )


def load(job: Job, metric: Metric) -> Column | Total:
    """A metric's scores, from the parts of all workers."""
    found = (score for folder, share in _parts(job, metric) for score in _read(job, metric, folder, share))
    return merge({metric.name: score} for score in found)[metric.name]


def _read(job: Job, metric: Metric, folder: Path, share: range) -> Iterator[Column | Total]:
    if not metric.per_sample:
        yield from (Total.of(metric.name, row) for row in IndexedDataset(prefix(folder, metric.name, SUM)))
        return
    values = _vector(prefix(folder, metric.name, BY_SAMPLE), share)
    lists = f"{metric.name}_{ID_LISTS}"
    ids = None if job.sample_ids is None else job.sample_ids[share.start : share.stop]
    if files := [path for path in folder.glob("*.csv") if path.name.startswith(lists)]:
        try:  # DeepSpeed's map, and hooks that follow it, write a file of ids for each value
            by_value = {
                int(path.stem.removeprefix(lists)): list(map(int, path.read_text().replace(",", " ").split()))
                for path in files
            }
        except ValueError as error:
            raise InputError(f"A CSV file in {folder} is not a list of sample ids: {error}.") from None
        ids = ids_by_position(values, by_value, f"The CSV files in {folder}")
    elif Path(f"{prefix(folder, metric.name, IDS)}.idx").exists():
        ids = _vector(prefix(folder, metric.name, IDS), share)
    yield column(metric, share, values, ids)


def _vector(pair: Path, share: range) -> Array:
    matrix = np.array(IndexedDataset(pair))
    if matrix.shape != (len(share), 1):
        raise InputError(
            f"{pair} has shape {matrix.shape}, but should have a row of one number for each of "
            f"{samples(share)}. Run that worker's run_map() again."
        )
    return matrix[:, 0]


def _parts(job: Job, metric: Metric) -> Iterator[tuple[Path, range]]:
    for worker in range(job.workers):
        for thread, share in enumerate(job.shares(worker)):
            if share:
                yield _folder(job, metric, worker, thread), share


def _folder(job: Job, metric: Metric, worker: int, thread: int) -> Path:
    return job.folder(metric) / f"worker{worker}_thread{thread}"


def _stored_type(metric: Metric, array: Array) -> DType:
    """The declared dtype if it loses nothing, else a wide one: a custom reduce may add to what it reads."""
    if array.dtype.kind == "f":
        return array.dtype
    if metric.dtype is not None and np.array_equal(array.astype(metric.dtype), array):
        return metric.dtype
    return np.dtype("<i8") if array.itemsize < 8 else array.dtype


def _label(job: Job, share: range) -> dict[str, int]:
    return {"version": _VERSION, "samples": job.size, "start": share.start, "stop": share.stop}


def _check_label(job: Job, folder: Path, share: range) -> None:
    path, expected = folder / _LABEL, _label(job, share)
    if not path.exists():  # a custom map need not write one
        return
    try:
        found = json.loads(path.read_bytes())
    except ValueError:
        found = "something unreadable"
    if found != expected:
        raise InputError(
            f"{path} says {found}, where this analysis needs {expected}. The part was mapped with another "
            "dataset, num_workers or num_threads. Give run_map() and run_reduce() the same ones."
        )


def _some(folders: list[Path]) -> str:
    return ", ".join(folder.name for folder in folders[:8]) + (" and others" if len(folders) > 8 else "")
