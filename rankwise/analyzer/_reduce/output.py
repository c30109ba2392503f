"""The reduce: from each rank's scores to the files, which the root rank writes."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rankwise._common.errors import InputError
from rankwise.analyzer._distributed.communicator import Communicator
from rankwise.analyzer._model import scores
from rankwise.analyzer._model.arrays import Array, DType
from rankwise.analyzer._model.errors import USE_POSITIONS
from rankwise.analyzer._model.scores import Column, Total, ValueRange, common_dtype
from rankwise.analyzer._model.spec import AnalysisSpec, Metric
from rankwise.analyzer._reduce.sort import Samples, sort
from rankwise.analyzer._storage.format import PairWriter, write_rows
from rankwise.analyzer._storage.names import BY_SAMPLE, MERGED, SAMPLES, SUM, VALUES, is_output, prefix
from rankwise.analyzer._storage.staging import replacing

_MERGED_ROWS = 100


@dataclass(frozen=True)
class FileVariant:
    """The details in which the files of the two analyzers differ."""

    ties_by_id: bool  # otherwise ties stay in the order of the dataset
    narrow_ids: bool  # whether the dtype of `index_to_sample` fits only the ids, and not also the positions
    documents: int  # the length of the document index of the three main files


def reduce(
    spec: AnalysisSpec,
    comm: Communicator,
    variant: FileVariant,
    score_of: Callable[[Metric], Column | Total | None],
) -> None:
    """Write every metric's files, and replace the earlier ones only when all are complete."""
    folders = [spec.folder(metric) for metric in spec.metrics]
    with _naming_save_path(spec), contextlib.ExitStack() as publishing:
        with comm.propagate_errors():
            staged = publishing.enter_context(replacing(folders, is_output)) if comm.is_root else folders
        for metric, staging in zip(spec.metrics, staged, strict=True):
            with comm.propagate_errors():
                score = score_of(metric)
            files = _Files(comm, staging, metric.name)
            if metric.per_sample:
                assert not isinstance(score, Total)
                _write_index(spec, files, variant, score)
            else:
                assert not isinstance(score, Column)
                _write_total(files, score)
        comm.barrier()  # raises if any rank has failed
        with comm.propagate_errors(barrier=True):
            publishing.close()


@contextlib.contextmanager
def _naming_save_path(spec: AnalysisSpec) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:  # a failed write does not say where
            where = f"while writing to {spec.save_path}"
            error.strerror = f"{error.strerror}, {where}. The earlier files are intact"
        raise


@dataclass(frozen=True)
class _Files:
    """Writes one metric's files, whose contents are spread over the ranks in rank order."""

    comm: Communicator
    folder: Path
    name: str

    def write(self, kind: str, dtype: DType, elements: Array, ends: Array | None, documents: int) -> None:
        """Without `ends`, each element is a row."""
        comm = self.comm
        rows = sum(comm.all_gather(len(elements if ends is None else ends)))
        if not comm.is_root:
            for array in (elements,) if ends is None else (ends, elements):
                comm.gather_chunked(array)
            return
        with comm.propagate_errors():
            writer = PairWriter(prefix(self.folder, self.name, kind), dtype, rows, documents)
        if ends is None:
            comm.gather_chunked(elements, writer.add_rows)
        else:
            comm.gather_chunked(ends, writer.add_ends)
            comm.gather_chunked(elements, writer.add_elements)
        with comm.propagate_errors():
            writer.finish()


def _write_index(spec: AnalysisSpec, files: _Files, variant: FileVariant, column: Column | None) -> None:
    comm = files.comm
    samples, wide_type = _samples(spec, files, column)
    # Given ids were checked before the map. The ranks must agree to skip this, since it is collective.
    if samples.renumbered and not all(comm.all_gather(spec.ids_are_given)):
        _check_ids_differ(spec, comm, samples)
    value_type = samples.values.dtype
    id_type = samples.ids.dtype if variant.narrow_ids else wide_type

    files.write(BY_SAMPLE, value_type, samples.values, None, variant.documents)
    partition = sort(comm, samples, ties_by_id=variant.ties_by_id)
    files.write(VALUES, value_type, partition.values, None, variant.documents)
    files.write(SAMPLES, id_type, partition.ids, partition.ends, variant.documents)

    # The merged file joins every `step` rows into one, and the last rank adds a row for any that remain.
    step = max(1, partition.rows // _MERGED_ROWS)
    merged = partition.ends[(-partition.rows_before - 1) % step :: step]
    if partition.rows % step and comm.rank == comm.size - 1:
        merged = np.append(merged, spec.size)
    files.write(MERGED, wide_type, partition.ids, merged, 2)


def _check_ids_differ(spec: AnalysisSpec, comm: Communicator, samples: Samples) -> None:
    """Sort the ids as if they were values, which gives a row for each distinct one."""
    unused = np.zeros(len(samples.ids), np.uint8)
    by_id = sort(comm, Samples(samples.ids, unused, samples.start, renumbered=False), ties_by_id=False)
    if by_id.rows < spec.size:
        hook = ", or from a hook's metric_to_sample_dict" if spec.hooks else ""
        raise InputError(
            f"There are only {by_id.rows:,} distinct ids for {spec.size:,} samples. They come from the "
            f"dataset's 'index' field{hook}. {USE_POSITIONS}"
        )


def _samples(spec: AnalysisSpec, files: _Files, column: Column | None) -> tuple[Samples, DType]:
    """Move the column into arrays that have the same dtypes on every rank.

    Also returns the dtype that holds both the ids and the positions.
    """
    comm, values, ids = files.comm, np.empty(0), None
    value_range = id_range = None
    with comm.propagate_errors():
        if column is not None:
            values, ids = column.values.take(), None if column.ids is None else column.ids.take()
            value_range, id_range = ValueRange.of(values), None if ids is None else ValueRange.of(ids)
    counts, *gathered = zip(*comm.all_gather([len(values), value_range, id_range]), strict=True)
    value_ranges, id_ranges = ([ValueRange(*each) for each in ranges if each] for ranges in gathered)
    if 0 < len(id_ranges) < len(value_ranges):
        raise scores.mixed_ids()

    start, positions = sum(counts[: comm.rank]), ValueRange(0, spec.size - 1)
    value_type = common_dtype(value_ranges, f"the values of metric {files.name!r}")
    id_type = common_dtype(id_ranges or [positions], "the sample ids")
    wide_type = common_dtype([*id_ranges, positions], "the sample ids")
    if ids is None:
        ids = np.arange(start, start + len(values), dtype=id_type)
    values, ids = values.astype(value_type, copy=False), ids.astype(id_type, copy=False)
    return Samples(values, ids, start, renumbered=bool(id_ranges)), wide_type


def _write_total(files: _Files, own: Total | None) -> None:
    comm = files.comm
    summaries = comm.all_gather(None if own is None else [own.shape, own.words.dtype.str])
    shapes, dtypes = zip(*filter(None, summaries), strict=True)
    for shape in shapes:
        if shape != shapes[0]:
            raise scores.mixed_shapes(files.name, shapes[0], shape)
    if len(set(dtypes)) > 1:
        raise scores.mixed_kinds(f"the totals of metric {files.name!r}")

    total = Total(files.name, shapes[0], np.zeros((2, int(np.prod(shapes[0]))), dtypes[0]))

    def add(piece: Array) -> None:
        for words in piece:
            total.add(Total(files.name, total.shape, words))

    comm.gather_chunked(total.words[None][:0] if own is None else own.words[None], add)
    if comm.is_root:
        with comm.propagate_errors():
            row = total.array()
            write_rows(prefix(files.folder, files.name, SUM), row[None], row.dtype)
