"""The names of a metric's files, in the output and in the part files."""

from pathlib import Path

BY_SAMPLE, VALUES, SAMPLES = "sample_to_metric", "index_to_metric", "index_to_sample"
MERGED, SUM = "index_to_sample_percentile_merged", "metric_value"
IDS, ID_LISTS = "sample_ids", "metric_to_sample_"


def prefix(folder: Path, metric: str, kind: str) -> Path:
    """The path of a pair, without its `.bin` or `.idx`."""
    return folder / f"{metric}_{kind}"


def index_file(folder: Path, metric: str, kind: str) -> Path:
    return folder / f"{metric}_{kind}.idx"


def is_output(path: Path) -> bool:
    return _is_pair(path, path.parent.name, BY_SAMPLE, VALUES, SAMPLES, MERGED, SUM)


def is_part(path: Path) -> bool:
    metric = path.parent.parent.name
    return path.name.startswith(f"{metric}_{ID_LISTS}") or _is_pair(path, metric, BY_SAMPLE, SUM, IDS)


def _is_pair(path: Path, metric: str, *kinds: str) -> bool:
    return path.suffix in (".bin", ".idx") and path.stem in [f"{metric}_{kind}" for kind in kinds]
