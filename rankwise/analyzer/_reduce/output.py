"""The reduce: from each rank's scores to the files, which the first rank writes."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from rankwise.analyzer._distributed.communicator import Team
from rankwise.analyzer._model.arrays import Array, DType
from rankwise.analyzer._model.scores import (
    Column,
    Extent,
    Total,
    fit,
    mixed_ids,
    mixed_kinds,
    mixed_shapes,
)
from rankwise.analyzer._model.spec import Job, Metric
from rankwise.analyzer._reduce.sort import Samples, sort
from rankwise.analyzer._storage.names import BY_SAMPLE, MERGED, SAMPLES, SUM, VALUES, is_output, prefix
from rankwise.analyzer._storage.staging import replacing
from rankwise.analyzer._storage.writer import PairWriter, write_rows

_MERGED_ROWS = 100


@dataclass(frozen=True)
class Dialect:
    """The details in which the files of the two analyzers differ."""

    ties_by_id: bool
    """Otherwise ties stay in the order of the dataset."""
    narrow_ids: bool
    """Whether `index_to_sample` is fitted to the ids alone, and not also to the size of the dataset."""
    documents: int
    """The length of the document index of the three main files."""


def reduce(
    job: Job, team: Team, dialect: Dialect, score_of: Callable[[Metric], Column | Total | None]
) -> None:
    """Write every metric's files, and only then put them in the place of the earlier ones."""
    folders = [job.folder(metric) for metric in job.metrics]
    with _explaining(job), contextlib.ExitStack() as publishing:
        with team.telling():
            drafts = publishing.enter_context(replacing(folders, is_output)) if team.writes else folders
        for metric, draft in zip(job.metrics, drafts, strict=True):
            with team.telling():
                score = score_of(metric)
            files = _Files(team, draft, metric.name)
            if metric.per_sample:
                assert not isinstance(score, Total)
                _index(job, files, dialect, score)
            else:
                assert not isinstance(score, Column)
                _add_up(files, score)
        team.share(None)  # no rank has failed
        with team.together():
            publishing.close()


@contextlib.contextmanager
def _explaining(job: Job) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:  # a failed write does not say where
            error.strerror = (
                f"{error.strerror}, while writing to {job.save_path}. The earlier files are intact"
            )
        raise


@dataclass(frozen=True)
class _Files:
    """The files of one metric, whose contents lie on the ranks in order."""

    team: Team
    folder: Path
    name: str

    def write(self, kind: str, dtype: DType, elements: Array, ends: Array | None, documents: int) -> None:
        """Without `ends`, each element is a row."""
        team = self.team
        rows = sum(team.share(len(elements if ends is None else ends)))
        if not team.writes:
            for array in (elements,) if ends is None else (ends, elements):
                team.funnel(array)
            return
        with team.telling():
            writer = PairWriter(prefix(self.folder, self.name, kind), dtype, rows, documents)
        if ends is None:
            team.funnel(elements, writer.add_rows)
        else:
            team.funnel(ends, writer.add_ends)
            team.funnel(elements, writer.add_elements)
        with team.telling():
            writer.finish()


def _index(job: Job, files: _Files, dialect: Dialect, column: Column | None) -> None:
    team, (samples, wide_type) = files.team, _samples(job, files, column)
    value_type = samples.values.dtype
    id_type = samples.ids.dtype if dialect.narrow_ids else wide_type

    files.write(BY_SAMPLE, value_type, samples.values, None, dialect.documents)
    stretch = sort(team, samples, ties_by_id=dialect.ties_by_id)
    files.write(VALUES, value_type, stretch.values, None, dialect.documents)
    files.write(SAMPLES, id_type, stretch.ids, stretch.ends, dialect.documents)

    step = max(1, stretch.rows // _MERGED_ROWS)
    merged = stretch.ends[(-stretch.rows_before - 1) % step :: step]
    if stretch.rows % step and team.rank == team.size - 1:
        merged = np.append(merged, job.size)
    files.write(MERGED, wide_type, stretch.ids, merged, 2)


def _samples(job: Job, files: _Files, column: Column | None) -> tuple[Samples, DType]:
    """Empty the column into arrays of the same dtypes on every rank.

    Also gives the dtype that would hold both the ids and the positions.
    """
    team, values, ids, summary = files.team, np.empty(0), None, None
    with team.telling():
        if column is not None:
            values, ids = column.values.take(), None if column.ids is None else column.ids.take()
            extents = [None if array is None else astuple(Extent.of(array)) for array in (values, ids)]
            summary = [len(values), *extents]
    summaries = team.share(summary)
    start = sum(summary[0] for summary in summaries[: team.rank] if summary)
    _, value_extents, id_extents = zip(*filter(None, summaries), strict=True)
    if any(id_extents) and not all(id_extents):
        raise mixed_ids()

    positions = Extent(0, job.size - 1)
    recorded = [Extent(*extent) for extent in id_extents if extent] or [positions]
    value_type = fit([Extent(*extent) for extent in value_extents], f"the values of metric {files.name!r}")
    id_type, wide_type = fit(recorded, "the sample ids"), fit([*recorded, positions], "the sample ids")
    if ids is None:
        ids = np.arange(start, start + len(values), dtype=id_type)
    values, ids = values.astype(value_type, copy=False), ids.astype(id_type, copy=False)
    return Samples(values, ids, start, renumbered=any(id_extents)), wide_type


def _add_up(files: _Files, own: Total | None) -> None:
    team = files.team
    summaries = team.share(None if own is None else [own.shape, own.words.dtype.str])
    shapes, dtypes = zip(*filter(None, summaries), strict=True)
    for shape in shapes:
        if shape != shapes[0]:
            raise mixed_shapes(files.name, shapes[0], shape)
    if len(set(dtypes)) > 1:
        raise mixed_kinds(f"the totals of metric {files.name!r}")

    total = Total(files.name, shapes[0], np.zeros((2, int(np.prod(shapes[0]))), dtypes[0]))

    def add(piece: Array) -> None:
        for words in piece:
            total.add(Total(files.name, total.shape, words))

    team.funnel(total.words[None][:0] if own is None else own.words[None], add)
    if team.writes:
        with team.telling():
            row = total.array()
            write_rows(prefix(files.folder, files.name, SUM), row[None], row.dtype)
