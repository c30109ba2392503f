"""`rankwise run`: DeepSpeed's flags, with hyphens or underscores."""

import argparse
import os
import re
import shlex
from collections.abc import Callable, Iterable
from typing import Any

from rankwise._common.words import nearest
from rankwise.cli._other_launchers import ADVICE
from rankwise.launcher._common.hostfile import MAX_SLOTS
from rankwise.launcher._controller.main import launch
from rankwise.launcher._plan.commands import LAUNCHERS
from rankwise.launcher._plan.options import LEVELS, Options


def _whole(least: int, most: int) -> Callable[[str], int | None]:
    def convert(text: str) -> int | None:
        if text.strip() == "-1":  # DeepSpeed's way of not giving a number
            return None
        if not (text.strip().isdecimal() and len(text) < 20 and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return convert


def _seconds(least: float) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            if least <= float(text) <= 86400:
                return float(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from {least:g} to 86400")

    return convert


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} cannot be split as a shell would: {error}") from None


def _folder(text: str) -> str:
    return "" if text == "None" else text


def _variable(text: str) -> tuple[str, str]:
    """The errors quote no value, which may be a secret."""
    name, equals, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]*", name):
        raise argparse.ArgumentTypeError("expected NAME or NAME=VALUE, with one --env for each variable")
    if not equals and name not in os.environ:
        raise argparse.ArgumentTypeError(f"{name} is not set here: export it, or write {name}=VALUE")
    return name, value if equals else os.environ[name]


def _value(metavar: str, purpose: str, convert: Callable[[str], object] = str, **more: Any) -> dict[str, Any]:
    return {"metavar": metavar, "help": purpose, "type": convert, **more}


def _switch(purpose: str) -> dict[str, Any]:
    return {"action": "store_true", "help": purpose}


_PORT = _whole(1, 65535)
_FLAGS: dict[str, dict[str, dict[str, Any]]] = {
    "where the ranks run": {
        "-H --hostfile": _value(
            "FILE", "lines such as `node1 slots=8` (default: /job/hostfile if it exists)"
        ),
        "-i --include": _value("FILTER", "use only these hosts and slots, such as node1@node2:0,2"),
        "-e --exclude": _value("FILTER", "use all but these"),
        "--num_nodes": _value(
            "N", "use the first N hosts; with --no_ssh, no hostfile is needed", _whole(1, 10**9)
        ),
        "--num_gpus --num_accelerators": _value("N", "start N ranks on each host", _whole(1, MAX_SLOTS)),
        "--master_addr": _value("ADDRESS", "where the ranks meet (default: the first host's address)"),
        "--master_port": _value("PORT", "their port (default: a free one)", _PORT),
    },
    "how other hosts are reached": {
        "--launcher": _value("NAME", f"{', '.join(LAUNCHERS)} (default: ssh)", str.lower, choices=LAUNCHERS),
        "--launcher_args": _value("TEXT", "more arguments for that tool", _words),
        "--ssh_port": _value("PORT", "the port for ssh and pdsh", _PORT),
        "--venv_script": _value("FILE", "a script that bash sources first on each host"),
        "--force_multi": _switch("use that tool even for this host alone"),
        "--no_ssh": _switch("start only this host's ranks; run the same command on every host"),
        "--node_rank": _value("N", "with --no_ssh, this host's place among the hosts", _whole(0, 10**9)),
        "--no_ssh_check": _switch("accepted, with no effect: there is no trial connection"),
        "--link_timeout": _value("SECONDS", "end the job when a host is silent this long (30)", _seconds(2)),
    },
    "what each rank runs": {
        "--module": _switch("SCRIPT is a module, as for python -m"),
        "--no_python": _switch("SCRIPT is a program to execute"),
        "--no_local_rank": _switch("do not pass --local_rank=N to the script"),
        "--env": _value(
            "NAME[=VALUE]",
            "give every rank this variable, by default with its value here",
            _variable,
            action="append",
        ),
        "--bind_cores_to_rank": _switch("give each rank its own share of the cores"),
        "--bind_core_list": _value("LIST", "the cores to share out, such as 0,2-5"),
        "--grace_period": _value(
            "SECONDS", "time before SIGKILL (30 after a signal, 1 after a failure)", _seconds(0)
        ),
        "--max_restarts": _value(
            "N", "start all ranks again after a failure, up to N times", _whole(0, 10**9)
        ),
        "--autotuning": _value("MODE", argparse.SUPPRESS),
    },
    "output": {
        "--enable_each_rank_log": _value(
            "DIR", "write each rank's output to DIR/<time>_rank<N>.log", _folder
        ),
        "--tee": _switch("with --enable_each_rank_log, print the output as well"),
        "--prefix_output": _switch("begin each line on the console with its rank"),
        "--log_dir": _value(
            "DIR", "record every rank's communication in DIR, and explain a hang or a failure"
        ),
        "--log_level": _value("LEVEL", f"{', '.join(LEVELS)} (default: info)", str.lower, choices=LEVELS),
        "-q --quiet": _switch("the same as --log_level error"),
        "--save_pid": _switch("write the launcher's process id to /tmp/<id>.deepspeed"),
        "--dry_run": _switch("print who would run where, and the commands; start nothing"),
        "-h --help": {"action": "help", "help": "print this text"},
    },
}
_CONFLICTS = (
    ("include", "exclude"),
    *((chosen, counted) for chosen in ("include", "exclude") for counted in ("num_nodes", "num_gpus")),
    ("module", "no_python"),
)


def main(argv: list[str]) -> int:
    return start(parse(argv))


def start(options: Options) -> int:
    return launch(options, log_reader="rankwise.cli._watch.for_launcher")


def parse(argv: list[str]) -> Options:
    parser = argparse.ArgumentParser(
        prog="rankwise run",
        usage="%(prog)s [flags] SCRIPT [arguments]",
        description="Start SCRIPT once a slot, on one host or many. Flags take hyphens or underscores.",
        argument_default=argparse.SUPPRESS,
        add_help=False,
    )
    for title, flags in _FLAGS.items():
        group = parser.add_argument_group(title)
        for names, details in flags.items():
            group.add_argument(*names.split(), **details)
    ours, program = _split(argv, parser)
    given = {name: value for name, value in vars(parser.parse_args(ours)).items() if value is not None}
    if given.pop("autotuning", None):
        parser.error(f"--autotuning {ADVICE['--autotuning']}")
    for one, other in _CONFLICTS:
        if given.get(one) and given.get(other):
            parser.error(f"--{one} cannot be combined with --{other}")
    if not program:
        parser.error("name the script to run")
    given.pop("no_ssh_check", None)
    if given.pop("quiet", False):
        given["log_level"] = "error"
    return Options(program[0], program[1:], **given)


def _split(argv: list[str], parser: argparse.ArgumentParser) -> tuple[list[str], list[str]]:
    """Our flags, spelt in full, and the program. argparse would read flags out of the script's too."""
    known = {
        name: each for flags in _FLAGS.values() for names, each in flags.items() for name in names.split()
    }
    ours, rest = [], list(argv)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        typed, equals, value = word.partition("=")
        if not typed.startswith("--") and "type" in known.get(word[:2], {}) and len(typed) > 2:
            typed, equals, value = word[:2], "=", word[2:]
        name = typed[:2] + typed[2:].replace("-", "_")
        if name in ADVICE and name not in known:
            parser.error(f"{typed} {ADVICE[name]}")
        matches = [name] if name in known else [each for each in known if each.startswith(name)]
        if len({id(known[match]) for match in matches}) > 1:
            parser.error(f"{typed} could mean {' or '.join(matches)}")
        if not matches:
            parser.error(_not_a_flag(typed, name, known))
        if matches[0] == "--tee" and (equals or (rest and re.fullmatch(r"[0-3]|\d+:[0-3].*", rest[0]))):
            parser.error("--tee takes no value, unlike torchrun's: it prints both streams of every rank")
        if "type" in known[matches[0]] and not equals:
            if not rest or (rest[0].startswith("--") and matches[0] != "--launcher_args"):
                parser.error(f"{typed} needs a value")
            equals, value = "=", rest.pop(0)
        ours += [matches[0], ""] if equals and not value else [matches[0] + equals + value]
    return ours, rest


def _not_a_flag(typed: str, name: str, known: Iterable[str]) -> str:
    """Another launcher's flag may be cut short or misspelt too, and must not be taken for one of ours."""
    if name == "--local_rank":
        return f"{typed} is not a flag: the launcher itself passes it to the script."
    guess = next((each for each in ADVICE if each.startswith(name)), None)
    guess = guess or nearest(name, [*known, *ADVICE], cutoff=0.7)
    if guess in ADVICE:
        return f"{typed} is not a flag. {guess} {ADVICE[guess]}"
    advice = f"Did you mean {guess}?" if guess else "See --help. The script's own flags go after its name."
    return f"{typed} is not a flag. {advice}"
