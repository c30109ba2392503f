"""Part files: the scores of one thread, kept on disk between `run_map` and `run_reduce`."""

import contextlib
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from rankwise._common.errors import InputError, SetupError
from rankwise.analyzer._indexed import IndexedDataset
from rankwise.analyzer._map.hooks import ids_by_position
from rankwise.analyzer._map.mapper import column
from rankwise.analyzer._model.arrays import Array, DType
from rankwise.analyzer._model.errors import samples
from rankwise.analyzer._model.scores import Column, Scores, Total, merge
from rankwise.analyzer._model.spec import AnalysisSpec, Metric
from rankwise.analyzer._storage.format import sync, write_rows
from rankwise.analyzer._storage.names import BY_SAMPLE, ID_LISTS, IDS, SUM, index_file, is_part, prefix
from rankwise.analyzer._storage.staging import replacing

_VERSION = 1
_MANIFEST, _UNFINISHED = "part.json", "unfinished"


@contextlib.contextmanager
def renewing(spec: AnalysisSpec, threads: Iterable[int]) -> Iterator[None]:
    """Mark these threads' earlier parts until the block succeeds, so that no reduce takes them for new."""
    marks = [_folder(spec, m, spec.worker, thread) / _UNFINISHED for thread in threads for m in spec.metrics]
    for mark in marks:
        if mark.parent.is_dir():
            mark.touch()
    yield
    for mark in marks:
        mark.unlink(missing_ok=True)


def save(spec: AnalysisSpec, by_thread: Mapping[int, Scores]) -> None:
    """Write a part for each of this worker's given threads."""
    shards = spec.shards(spec.worker)
    parts = [
        (metric, thread, scores[metric.name])
        for thread, scores in by_thread.items()
        for metric in spec.metrics
        if metric.name in scores
    ]
    folders = [_folder(spec, metric, spec.worker, thread) for metric, thread, _ in parts]
    with replacing(folders, is_part) as staged:
        for (metric, thread, score), staging in zip(parts, staged, strict=True):
            if isinstance(score, Total):
                rows = score.words if score.words.dtype.kind == "f" else score.array()[None]
                write_rows(prefix(staging, metric.name, SUM), rows, _stored_type(metric, rows))
            else:
                values = score.values.array()
                write_rows(prefix(staging, metric.name, BY_SAMPLE), values, _stored_type(metric, values))
                if score.ids is not None:
                    write_rows(prefix(staging, metric.name, IDS), score.ids.array(), score.ids.array().dtype)
            (staging / _MANIFEST).write_text(json.dumps(_manifest(spec, shards[thread])) + "\n")
            sync(staging / _MANIFEST)


def check(spec: AnalysisSpec) -> None:
    """Raise unless every part exists and was made for this analysis. Warn if some look stale."""
    for metric in spec.metrics:
        kind = BY_SAMPLE if metric.per_sample else SUM
        indexes = {folder: index_file(folder, metric.name, kind) for folder, _ in _parts(spec, metric)}
        if missing := [folder for folder, index in indexes.items() if not index.exists()]:
            raise SetupError(
                f"Metric {metric.name!r} lacks {len(missing)} of its {len(indexes)} parts in "
                f"{spec.folder(metric)}: {_listing(missing)}. Finish run_map() on those workers, with the "
                "same num_workers, num_threads and save_path. A custom map must write the parts, or come "
                "with a custom_reduce."
            )
        if stale := [folder for folder in indexes if (folder / _UNFINISHED).exists()]:
            raise SetupError(
                f"A run_map() that has not finished was to replace these parts in {spec.folder(metric)}: "
                f"{_listing(stale)}. Wait for it, or run it again. To use the earlier parts all the same, "
                f"delete the file named {_UNFINISHED} in each."
            )
        for folder, shard in _parts(spec, metric):
            _check_manifest(spec, folder, shard)
        output = index_file(spec.folder(metric), metric.name, kind)
        reduced = output.stat().st_mtime_ns if output.exists() else 0
        old = [folder for folder, index in indexes.items() if index.stat().st_mtime_ns <= reduced]
        if 0 < len(old) < len(indexes):
            logging.getLogger("rankwise").warning(
                "rankwise: some parts of metric %r are new since the last reduce, but not %s. "
                "If the dataset or the metric has changed, map those again.",
                metric.name,
                _listing(old),
            )


def load(spec: AnalysisSpec, metric: Metric) -> Column | Total:
    """A metric's scores, from the parts of all workers."""
    found = (score for folder, shard in _parts(spec, metric) for score in _read(spec, metric, folder, shard))
    return merge({metric.name: score} for score in found)[metric.name]


def _read(spec: AnalysisSpec, metric: Metric, folder: Path, shard: range) -> Iterator[Column | Total]:
    if not metric.per_sample:
        yield from (Total.of(metric.name, row) for row in IndexedDataset(prefix(folder, metric.name, SUM)))
        return
    values = _vector(prefix(folder, metric.name, BY_SAMPLE), shard)
    stored = None if spec.ids_are_given else _stored_ids(metric, folder, shard, values)
    yield column(metric, shard, values, spec.ids(shard) if stored is None else stored)


def _stored_ids(metric: Metric, folder: Path, shard: range, values: Array) -> Array | None:
    lists = f"{metric.name}_{ID_LISTS}"
    if files := [path for path in folder.glob("*.csv") if path.name.startswith(lists)]:
        try:  # DeepSpeed's map, and hooks that follow it, write a file of ids for each value
            by_value = {
                int(path.stem.removeprefix(lists)): list(map(int, path.read_text().replace(",", " ").split()))
                for path in files
            }
        except ValueError as error:
            raise InputError(f"A CSV file in {folder} is not a list of sample ids: {error}.") from None
        return ids_by_position(values, by_value, f"The CSV files in {folder}")
    if index_file(folder, metric.name, IDS).exists():
        return _vector(prefix(folder, metric.name, IDS), shard)
    return None


def _vector(pair: Path, shard: range) -> Array:
    rows = IndexedDataset(pair)
    matrix = np.array(rows, rows.dtype)
    if matrix.shape != (len(shard), 1):
        raise InputError(
            f"{pair} has shape {matrix.shape}, but should have a row of one number for each of "
            f"{samples(shard)}. Run that worker's run_map() again."
        )
    return matrix[:, 0]


def _parts(spec: AnalysisSpec, metric: Metric) -> Iterator[tuple[Path, range]]:
    for worker in range(spec.workers):
        for thread, shard in enumerate(spec.shards(worker)):
            if shard:
                yield _folder(spec, metric, worker, thread), shard


def _folder(spec: AnalysisSpec, metric: Metric, worker: int, thread: int) -> Path:
    return spec.folder(metric) / f"worker{worker}_thread{thread}"


def _stored_type(metric: Metric, array: Array) -> DType:
    """The declared dtype if it loses nothing, else a wide one: a custom reduce may add to what it reads."""
    if array.dtype.kind == "f":
        return array.dtype
    if metric.dtype is not None and np.array_equal(array.astype(metric.dtype), array):
        return metric.dtype
    return np.dtype("<i8") if array.itemsize < 8 else array.dtype


def _manifest(spec: AnalysisSpec, shard: range) -> dict[str, int]:
    return {"version": _VERSION, "samples": spec.size, "start": shard.start, "stop": shard.stop}


def _check_manifest(spec: AnalysisSpec, folder: Path, shard: range) -> None:
    path, expected = folder / _MANIFEST, _manifest(spec, shard)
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


def _listing(folders: list[Path]) -> str:
    return ", ".join(folder.name for folder in folders[:8]) + (" and others" if len(folders) > 8 else "")
