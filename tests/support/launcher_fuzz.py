"""Seeded fuzzing of the parsers: `python launcher_fuzz.py SEED ROUNDS [outsized]`, in an empty folder.

Any exception but an InputError fails, and so does an input that takes too much CPU time or memory.
"""

import collections
import json
import random
import re
import resource
import signal
import sys
from pathlib import Path

from rankwise._common.errors import InputError
from rankwise._common.nodelist import MAX_HOSTS, expand
from rankwise.launcher._common.cores import parse_cores
from rankwise.launcher._common.envfile import apply_settings, read_settings, runs_commands
from rankwise.launcher._common.filters import select
from rankwise.launcher._common.hostfile import MAX_SLOTS, read_hostfile

MEMORY, CPU_SECONDS = 512 << 20, 10
HOSTS = {"a": range(2), "me@b": range(4), "n1": range(1), "n2": range(MAX_SLOTS)}
PIECES = [
    *"ab n190[]-,:@=#%;&`~'\"$(){}\\\t\r\n\0\u0663\u00b2\u2028\ufeff\udcff",
    "slots=",
    "export ",
    "::",
    "[1-3]",
]
PIECES += ["9" * 9, "9" * 5000, "$X", "${", "[0-99999]"]


def saved(text):
    Path("input").write_bytes(text.encode(errors="surrogateescape"))
    return "input"


def hostfile(text):
    hosts = read_hostfile(saved(text))
    assert all(re.fullmatch(r"[\w:][\w.:@%+-]*", name) and 0 <= hosts[name] <= MAX_SLOTS for name in hosts)


def filters(text):
    for flag in ("--include", "--exclude"):
        chosen = select(HOSTS, flag, text, "hosts")
        assert all(slots and set(slots) <= set(HOSTS[name]) for name, slots in chosen.items())


def env_file(text):
    settings = read_settings({"DS_ENV_FILE": str(Path(saved(text)).absolute())})
    environ = apply_settings((each for each in settings if not runs_commands(each)), {})
    assert not any("=" in name or "\0" in name + value for name, value in environ.items())


def node_list(text):
    names = expand(text)
    assert 0 < len(names) <= MAX_HOSTS
    assert not re.search(r"[\[\],\s]", "".join(names))


def core_list(text):
    cores = parse_cores(text)
    assert len(set(cores)) == len(cores) > 0


SAMPLES = {
    hostfile: "# hosts\nme@a slots=4 max_slots=8\nn[01-04,7] slots = 2\nb:4\nc\nc\nfd00::1\n",
    filters: "a:0@me@b:1,3@n[1-2]:0",
    env_file: "# env\nX=1\nexport Y=\"$X/${X} \\\"\" # why\nZ='a b'\nW=$(echo ')')\nexport A=~ B=2;\n",
    node_list: "node[001,007-015],r[1-2]n[3-4].ib,login",
    core_list: "0,2-5,8-11",
}
OUTSIZED = [
    *(piece * 90_000 for piece in ("[", "a@", "$(", "'", " ", "0,", "a=")),
    *("X=" + piece * 40_000 for piece in ("$X", "${", '"$(', " #")),
    "n" + "[1-2]" * 15_000,
    "n[1-1000000000]",
    "@".join(["n[1-2]:" + "0," * 1000 + "0"] * 60),
    "A=" + "x" * 100_000 + "\n" + "".join(f"B{n}=y$A\n" for n in range(50_000)),
]


def mutate(text, rng):
    for _ in range(rng.randint(1, 4)):
        start = rng.randint(0, len(text))
        end = start + rng.choice([0, 0, 1, 2, 8])
        middle = rng.choice(
            [rng.choice(PIECES), rng.choice(PIECES), "", text[start:end] * rng.choice([2, 300])]
        )
        text = text[:start] + middle + text[end:]
    return text


def main(seed, rounds, outsized):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    rng, outcomes = random.Random(seed), collections.Counter()
    for parser, sample in SAMPLES.items():
        for text in (*outsized, *(mutate(sample, rng) for _ in range(rounds))):
            signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)  # its signal ends the process
            try:
                parser(text)
                outcomes[f"{parser.__name__} read"] += 1
            except InputError as error:
                assert len(str(error)) < 1500, text[:200]  # noqa: PT017
                outcomes[f"{parser.__name__} refused"] += 1
            except BaseException:
                print(f"{parser.__name__}({text[:2000]!r})", file=sys.stderr)
                raise
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), OUTSIZED if "outsized" in sys.argv else [])
