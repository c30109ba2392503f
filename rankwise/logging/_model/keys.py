"""The summary's keys, for programs that prefer names which an editor can check."""

import enum


class SummaryKey(str, enum.Enum):
    """Each member equals its key, so `summary[SummaryKey.METADATA]` is `summary["metadata"]`."""

    SUMMARY = "summary"
    COUNT = "count"
    TOTAL_LATENCY_MS = "total_latency_ms"
    AVG_LATENCY_MS = "avg_latency_ms"
    P50_LATENCY_MS = "p50_latency_ms"
    P99_LATENCY_MS = "p99_latency_ms"
    TPUT_AVG_GBPS = "tput_avg_gbps"
    BUSBW_AVG_GBPS = "busbw_avg_gbps"
    MSG_SIZE_BYTES = "msg_size_bytes"
    MSG_SIZE_STR = "msg_size_str"
    TOTAL_BYTES = "total_bytes"
    UNTIMED = "untimed"

    STRAGGLER_ANALYSIS = "straggler_analysis"
    TOTAL_COMM_LAT_MS = "total_comm_lat_ms"
    TOTAL_STRAGGLER_MS = "total_straggler_ms"
    AVG_COMM_LAT_MS = "avg_comm_lat_ms"
    AVG_STRAGGLER_MS = "avg_straggler_ms"

    STRAGGLERS = "stragglers"
    VERDICT = "verdict"
    RANKS = "ranks"
    MESSAGE = "message"
    LOST_MS = "lost_ms"
    LOST_SHARE = "lost_share"
    SINCE = "since"
    SINCE_STEP = "since_step"
    HOSTS = "hosts"
    BY_RANK = "by_rank"
    RANK = "rank"
    HOST = "host"
    CAUSED_WAIT_MS = "caused_wait_ms"
    WAITED_MS = "waited_ms"
    TRANSFER_MS = "transfer_ms"
    GC_MS = "gc_ms"

    STEPS = "steps"
    AVG_STEP_MS = "avg_step_ms"
    AVG_COMM_MS = "avg_comm_ms"
    AVG_WAIT_MS = "avg_wait_ms"
    COMM_SHARE = "comm_share"

    PROBLEMS = "problems"
    KIND = "kind"
    OP = "op"
    STACKS = "stacks"
    FRAMES = "frames"

    METADATA = "metadata"
    WORLD_SIZE = "world_size"
    TIMESTAMP = "timestamp"
    ACCELERATOR = "accelerator"
    BACKEND = "backend"
    RUN = "run"
    NOTES = "notes"

    def __str__(self) -> str:
        return str(self.value)
