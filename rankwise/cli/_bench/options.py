"""The command line of `rankwise bench`, which the command and each of its ranks parse."""

import argparse
import re

from rankwise._common.errors import InputError
from rankwise._common.words import suggest

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,9})?) ?(?:([kmg])i?)?b?")
_OPERATIONS = (
    *("all_reduce", "inference_all_reduce", "reduce", "broadcast", "all_gather", "all_gather_into_tensor"),
    *("reduce_scatter", "reduce_scatter_tensor", "all_to_all", "all_to_all_single", "gather", "scatter"),
    *("send", "barrier"),
)
# nccl-tests' spellings, and the other half of a transfer.
_SPELLINGS = {name.replace("_", ""): name for name in _OPERATIONS} | {"sendrecv": "send", "recv": "send"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankwise bench",
        description="Measure a collective's latency and bandwidth by message size, and check its results.",
        epilog="To measure between hosts, start it as the job of a launcher and leave out --ranks: "
        "`srun rankwise bench`, or `rankwise run --hostfile FILE --no_local_rank --module rankwise bench`.",
    )
    add = parser.add_argument
    add("--ranks", type=int, metavar="N", help="processes to start (default: one per device; 2 on the CPU)")
    add("--backend", metavar="NAME", help="mpi, ccl, shm or one of torch's (default: the accelerator's)")
    add("--op", metavar="NAME", help=f"{', '.join(_OPERATIONS)} (default: the first)")
    add("--min-bytes", metavar="N", help="the smallest size, such as 4096, 64K or 1M (default: 4)")
    add("--max-bytes", metavar="N", help="the largest size (default: 64M)")
    add("--health", action="store_true", help="find slow devices and links, and exit with 3 if there are any")
    add("--json", action="store_true", help="print the results as JSON, and nothing else")
    return parser


def parse(argv: list[str]) -> argparse.Namespace:
    """The options, with the operation's own name and the sizes in bytes. A size not given is None."""
    options = _parser().parse_args(argv)
    if options.health and options.op is not None:
        raise InputError("--health always tests a matrix product and send and receive: leave out --op.")
    asked = "all_reduce" if options.op is None else options.op
    options.op = _SPELLINGS.get(asked.strip().lower().replace("_", "").replace("-", ""))
    if options.op is None:
        raise InputError(f"--op {asked!r} is not an operation. {suggest(asked, _OPERATIONS)}")
    low = options.min_bytes = _nbytes("--min-bytes", options.min_bytes)
    high = options.max_bytes = _nbytes("--max-bytes", options.max_bytes)
    if low and high and low > high:
        raise InputError(f"--min-bytes ({low:,}) is above --max-bytes ({high:,}): swap them.")
    return options


def _nbytes(flag: str, text: str | None) -> int | None:
    """K, M and G are powers of 1024, as in nccl-tests."""
    if text is None:
        return None
    size = _SIZE.fullmatch(text.strip().lower())
    nbytes = int(float(size[1]) * 1024 ** " kmg".index(size[2] or " ")) if size else 0
    if nbytes < 4:
        raise InputError(f"{flag} is {text!r}; expected a size of 4 bytes or more, such as 4096, 64K or 1G.")
    return nbytes
