"""A run's calls, steps, accounts and findings as columns for a data frame."""

import logging
import os
from dataclasses import fields
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rankwise._common import words
from rankwise._common.errors import InputError
from rankwise.logging._model.frames import innermost_of_user
from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import OPERATIONS
from rankwise.logging._model.profile import ACCOUNTS, INTERVAL, columns_of, lengths_of
from rankwise.logging._model.records import MAX_SITES, RankLog, Timing, exposed_from, placed, timed
from rankwise.logging._model.summary import Finding, Summary, Times

Columns = dict[str, NDArray[Any]]

_TABLES = "calls", "steps", "time", "findings"
_STEP_ACCOUNTS = [own.name for own in fields(Times) if own.name not in ("total", "other", "repeated", "down")]


def load(
    log_dir: str | os.PathLike[str], table: Literal["calls", "steps", "time", "findings"] = "calls"
) -> dict[str, NDArray[Any]]:
    """A table of the newest run in a log folder, as columns that `pandas.DataFrame` takes.

    `calls` has every rank's recent calls, `steps` every rank's steps by account, `time` the whole job's
    accounts, and `findings` why it is slow. docs/log-files.md lists the columns. Files that cannot be read
    are named in warnings.
    """
    from rankwise.logging._storage.reader import read_run

    if table not in _TABLES:
        raise InputError(f"load() has no table {table!r}. {words.suggest(str(table), _TABLES)}")
    run = read_run(log_dir, all_calls=table == "calls", all_steps=table == "steps")
    for note in run.faults:
        logging.getLogger("rankwise").warning("rankwise: %s", note)
    if table in ("calls", "steps"):
        return _calls(run.job) if table == "calls" else _steps(run.job)

    from rankwise.logging._analysis.pipeline import analyse
    from rankwise.logging._analysis.summarize import summary_of

    summary = summary_of(run, analyse(run.job))
    return _time(summary) if table == "time" else _findings(summary)


def _steps(job: Job) -> Columns:
    """An account's column includes what was carved out of it, such as `forward_without_core`."""

    def of_rank(log: RankLog) -> Columns:
        rows = log.profile.history if log.profile else np.zeros(0, INTERVAL)
        columns, total = columns_of(rows), lengths_of(rows) / 1e6
        accounts = {
            f"{name}_ms": np.sum([columns[own] for own in ACCOUNTS if own.startswith(name)], axis=0) / 1e6
            for name in _STEP_ACCOUNTS
        }
        return {
            "rank": np.full(len(rows), log.identity.rank, np.int64),
            "host": np.full(len(rows), log.identity.host, object),
            "step": rows["index"] if log.steps else np.full(len(rows), -1, np.int64),
            "steps": rows["steps"].astype(np.int64),
            "start": (rows["begin"] + log.clock_origin) / 1e9,
            "samples": columns["samples"] if columns["samples"].any() else np.full(len(rows), np.nan),
            "total_ms": total,
            **accounts,
            "other_ms": np.maximum(total - sum(accounts.values()), 0),
        }

    by_rank = [of_rank(log) for log in job.logs]
    return {name: np.concatenate([own[name] for own in by_rank]) for name in by_rank[0]}


def _time(summary: Summary) -> Columns:
    times = dict(vars(summary.time_s)) if summary.time_s else {}
    total = times.pop("total", 0) or 1
    seconds = np.array(list(times.values()), float)
    return {"account": np.array(list(times), object), "seconds": seconds, "share": seconds / total}


def _findings(summary: Summary) -> Columns:
    findings = summary.findings or ()
    columns = {
        own.name: np.fromiter((getattr(finding, own.name) for finding in findings), object, len(findings))
        for own in fields(Finding)
    }
    return columns | {name: columns[name].astype(float) for name in ("lost_share", "since_step")}


def _calls(job: Job) -> Columns:
    calls = np.concatenate([log.calls for log in job.logs])
    counts = [len(log.calls) for log in job.logs]

    def by_rank(values: list[Any], dtype: type) -> NDArray[Any]:
        return np.repeat(np.array(values, dtype), counts)

    origins = by_rank([log.clock_origin for log in job.logs], np.int64)
    # Format 1 has what follows only for the calls that the host itself waited for.
    complete = by_rank([log.version > 1 for log in job.logs], bool)
    has_issue_time = complete | (calls["timing"] != Timing.DEVICE)
    has_exposure = np.where(complete, placed(calls), np.isin(calls["timing"], (Timing.HOST, Timing.WAIT)))

    def named(table: list[str] | tuple[str, ...], column: str) -> NDArray[Any]:
        return np.take(np.array(table, object), calls[column])

    def sites(log: RankLog) -> NDArray[Any]:
        lines = [innermost_of_user(frames) or None for frames in log.sites]
        return np.take(np.array(lines + [None] * (MAX_SITES - len(lines)), object), log.calls["site"])

    return {
        "rank": by_rank([log.identity.rank for log in job.logs], np.int64),
        "host": by_rank([log.identity.host for log in job.logs], object),
        "name": named(job.names, "name"),
        "op": named([operation.name for operation in OPERATIONS], "op"),
        "group": named([group.name for group in job.groups], "group"),
        "group_size": np.array([len(group.ranks) for group in job.groups], np.int64)[calls["group"]],
        **{column: calls[column].astype(np.int64) for column in ("number", "bytes", "peer", "tag", "step")},
        "dtype": named(job.dtypes, "dtype"),
        "issued": np.where(has_issue_time, (calls["issued"] + origins) / 1e9, np.nan),
        "start": (calls["start"] + origins) / 1e9,
        "latency_ms": np.where(timed(calls), (calls["end"] - calls["start"]) / 1e6, np.nan),
        "exposed_ms": np.where(has_exposure, (calls["end"] - exposed_from(calls)) / 1e6, np.nan),
        "gc_ms": calls["gc_us"] / 1e3,
        "site": np.concatenate([sites(log) for log in job.logs]),
        "timing": named([timing.name.lower() for timing in Timing], "timing"),
    }
