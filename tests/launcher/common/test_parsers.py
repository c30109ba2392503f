"""The hostfile, filters, the env file, lists of hosts and lists of cores."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise._common.errors import InputError
from rankwise._common.nodelist import expand
from rankwise.launcher._common.cores import parse_cores
from rankwise.launcher._common.envfile import apply_settings, parse_settings
from rankwise.launcher._common.filters import select
from rankwise.launcher._common.hostfile import read_hostfile
from rankwise.launcher._common.text import read_lines
from support.launcher import IS_THOROUGH

HOSTS = {"a": range(2), "b": range(4), "me@c": range(1), "n1": range(1), "n2": range(1)}


@pytest.fixture
def save(tmp_path):
    def save(content):
        (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / "file")

    return save


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("b slots=2\na\tslots=4", {"b": 2, "a": 4}),
        ("\ufeffa slots=4\r\n\r\n# spare\r\nb slots=2\r\n", {"a": 4, "b": 2}),
        ("a slots=4\rb slots=2\r".encode("utf-16"), {"a": 4, "b": 2}),
        ("\ufeffa slots=4\n".encode("utf-16-be"), {"a": 4}),
        (b"# caf\xe9\na slots=4", {"a": 4}),
        ("a slots = 4", {"a": 4}),
        ("a\u00a0SLOTS=4", {"a": 4}),
        ("a:4", {"a": 4}),
        ("a", {"a": 1}),
        ("a\nb\na\nb\na:1", {"a": 3, "b": 2}),
        ("n[1-4] slots=8", {"n1": 8, "n2": 8, "n3": 8, "n4": 8}),
        ("r[1-2]n[09, 10]:2", {"r1n09": 2, "r1n10": 2, "r2n09": 2, "r2n10": 2}),
        ("  me@a.example slots=4 max_slots=8 # big\nb slots=0", {"me@a.example": 4, "b": 0}),
        ("10.0.0.1:2\nfd00::4\nfd00::5 slots=3", {"10.0.0.1": 2, "fd00::4": 1, "fd00::5": 3}),
    ],
)
def test_a_hostfile_is_read_as_meant(save, content, expected):
    assert list(read_hostfile(save(content)).items()) == list(expected.items())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a slots=4x", "whole number, not '4x'"),
        ("a slots=2.5", "whole number, not '2.5'"),
        ("a slots=-1", "whole number"),
        ("a slots=", "whole number"),
        ("a slots=99999", "limit of 4096 slots"),
        ("a b", "'b' cannot follow"),
        ("a slots=4 b slots=4", "'b' cannot follow"),
        ("a,b slots=4", "comma"),
        ("a:2 slots=4", "twice"),
        ("a slot=4", "does not give the slots"),
        ("slots=4", "begin with a host's name"),
        ("first slots=2", "first is on line 1 too"),
        ("-oProxyCommand slots=1", "not a host's name"),
        ("a;b", "not a host's name"),
        ("n[1-1000000000] slots=8", "limit of 100,000 hosts"),
        ("n[1-999]x[1-999]", "limit of 100,000 hosts"),
        ("n[4-1]", "rising range"),
        ("n[1-4", "not a list of hosts"),
    ],
)
def test_a_bad_line_is_named_with_its_file_and_the_expected_form(save, line, cause):
    path = save(f"first slots=2\n\n{line}\n")
    with pytest.raises(
        InputError, match=f"^{re.escape(path)}, line 3: .*{re.escape(cause)}.*`node1 slots=4`"
    ):
        read_hostfile(path)


@pytest.mark.parametrize("content", ["", "# nothing\n", "a slots=0", b"a\0"])
def test_a_hostfile_without_a_slot_is_refused(save, content):
    with pytest.raises(InputError, match=r"no host with a slot|not plain text"):
        read_hostfile(save(content))


def test_a_utf_16_file_that_ends_inside_a_character_is_refused(save):
    with pytest.raises(InputError, match="is damaged"):
        read_hostfile(save("a slots=16".encode("utf-16")[:-1]))


def test_an_endless_file_is_refused():
    with pytest.raises(InputError, match="larger than the limit"):
        read_lines("/dev/zero", "hostfile", 1)


@pytest.mark.parametrize(
    ("flag", "text", "expected"),
    [
        ("--include", "b:3,1,1@a", {"a": [0, 1], "b": [1, 3]}),
        ("--include", "a@a:1", {"a": [0, 1]}),
        ("--include", " b: 0 @ b:2", {"b": [0, 2]}),
        ("--include", "me@c@n[1-2]:0", {"me@c": [0], "n1": [0], "n2": [0]}),
        ("--exclude", "a:0,1@b:2@c@n1", {"b": [0, 1, 3], "n2": [0]}),
    ],
)
def test_a_filter_keeps_the_hostfiles_order(flag, text, expected):
    chosen = select(HOSTS, flag, text, "hosts")
    assert [(name, list(slots)) for name, slots in chosen.items()] == list(expected.items())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("n11", "'n11' is not a host of hosts. Did you mean 'n1'?"),
        ("a:2", "a has no slot 2 in hosts: its slots are 0,1."),
        ("a:0-1", "'0-1' is not a slot's number"),
        ("a:", "'' is not a slot's number"),
        ("a@b@c@n[1-2]", "leaves no slot of hosts"),
        ("n[1-1000000000]", "limit of 100,000 hosts"),
    ],
)
def test_a_bad_filter_names_the_cause_and_the_expected_form(text, cause):
    with pytest.raises(InputError, match=f"{re.escape(cause)}.*node1@node2:0,2"):
        select(HOSTS, "--exclude", text, "hosts")


@given(st.sets(st.sampled_from([(name, slot) for name in ("a", "b") for slot in HOSTS[name]]), min_size=1))
def test_include_and_exclude_divide_the_slots_between_them(named):
    text = "@".join(f"{name}:{slot}" for name, slot in named)
    kept, rest = (
        {(name, slot) for name, slots in select(HOSTS, flag, text, "").items() for slot in slots}
        for flag in ("--include", "--exclude")
    )
    assert kept == named
    assert rest == {(name, slot) for name, slots in HOSTS.items() for slot in slots} - named


def value_of(line, **environ):
    return apply_settings(parse_settings([line], "env"), {"PATH": "/bin:/usr/bin", **environ})["X"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("X=1", "1"),
        ("  export  X = a b  ", "a b"),
        ("X=", ""),
        ("X= # nothing", ""),
        ("X=a   # why", "a"),
        ("X=#a#b", "#a#b"),
        ('X="a # b " # why', "a # b "),
        ('X="a"   # why', "a"),
        ("X==mlx5_0:1,^lo", "=mlx5_0:1,^lo"),
        ('X={"k":1}', '{"k":1}'),
        ("X=it's", "it's"),
        (r"X=C:\new\table", r"C:\new\table"),
        (r'X="say \"hi\" for \$5"', 'say "hi" for $5'),
        ("X='$HOME $(false)'", "$HOME $(false)"),
        ("X=/x:$HOME:${HOME}y:$UNSET", "/x:/h:/hy:"),
        ("X=~/cache", "/h/cache"),
        ("X=5$", "5$"),
        ("X=8.0;9.0+PTX", "8.0;9.0+PTX"),
        ("X=DRIVER=odbc;UID=me;", "DRIVER=odbc;UID=me;"),
        ("X=host=db port=5432", "host=db port=5432"),
        ("X=--a=1 --B=2", "--a=1 --B=2"),
        ('export X={"k": "a B=1;"}', '{"k": "a B=1;"}'),
        ("export X=http://a?b=1&c=2", "http://a?b=1&c=2"),
        ("export X= a", "a"),
        ("X=~:/x:~/bin:a~/b", "/h:/x:/h/bin:a~/b"),
        ("X=`echo a`b", "ab"),
        ('X="$(echo ")" | tr ")" a)-${UNSET:-b}"', "a-b"),
    ],
)
def test_an_env_line_is_read_as_meant(line, expected):
    assert value_of(line, HOME="/h") == expected


@pytest.mark.parametrize(
    "line",
    [
        "secret",
        "1X=2",
        "=secret",
        "X: secret",
        "export X secret",
        "X secret=1",
        "set X=secret",
        'X="secret',
        "X=$(secret",
        "X=\u201csecret\u201d",
        "X=secret Y=2",
        "X=secret;",
        "X=secret; export y=2",
        "X=secret \\",
        "export X=1 secret",
        "export X=1 secret='",
        "export X=1; unset secret",
        "export X=8.0;secret",
        "export X=secret \\",
        "export X=secret\\",
        "export X=secret > /dev/null",
        "export X=(secret)",
        "export X=$'secret'",
        "export secret",
    ],
)
def test_a_bad_env_line_is_named_without_its_value(line):
    with pytest.raises(InputError, match=r"^env, line 2: .*NAME=VALUE") as error:
        parse_settings(["# first", line], "env")
    assert "secret" not in str(error.value)


def test_a_command_that_fails_and_a_value_that_keeps_doubling_are_errors():
    with pytest.raises(InputError, match=r"^env, line 2: .* of X ended with status 127") as error:
        apply_settings(parse_settings(["", "X=a$(secret)b"], "env"), {})
    assert "secret" not in str(error.value)
    with pytest.raises(InputError, match="longer than"):
        apply_settings(parse_settings(["X=ab", *["X=$X$X"] * 64], "env"), {})


@given(st.text(st.characters(exclude_categories=["Cs", "Cc"])))
def test_whatever_a_shell_would_quote_comes_back(text):
    assert value_of(f"X={shlex.quote(text)}") == text


def as_read_by_us_and_by_the_shell(line):
    environ = {"HOME": "/h", "PATH": "/bin:/usr/bin"}
    script = f'{line}\nprintf "%s\\0" "$A" "$B" "$C"'
    shell = subprocess.run(
        ["/bin/bash", "-c", script], env=environ, capture_output=True, text=True, check=True
    )
    ours = apply_settings(parse_settings([line], "env"), environ)
    return [ours.get(name, "") for name in "ABC"], shell.stdout.split("\0")[:3]


@pytest.mark.parametrize(
    "line",
    [
        "export A=1 B=2",
        "export A=1;",
        "export A=1;B=2;# why",
        "export A= B=2",
        "export A=1&&export B=$A",
        'A="1" B="2 3";',
        "A='1'; export A",
        'export A=$PATH:"/my tools":~/bin',
        'declare -x A="1"',
    ],
)
def test_a_line_of_a_shell_script_means_what_it_does_there(line):
    ours, shells = as_read_by_us_and_by_the_shell(line)
    assert ours == shells


PIECES = [
    "a",
    "=",
    ":",
    ",",
    "$HOME/",
    "${HOME}",
    "'; $x'",
    '" #$HOME;"',
    "\\ x",
    "\\;",
    "`echo a`",
    "$(echo ';')",
]
WORDS = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)


@settings(max_examples=300 if IS_THOROUGH else 30)
@given(st.tuples(WORDS, WORDS, WORDS), st.sampled_from([" ", "\t", ";", "; export ", " && export "]))
def test_several_exports_on_a_line_mean_what_they_do_to_the_shell(values, separator):
    line = "export " + separator.join(f"{name}=x{value}" for name, value in zip("ABC", values, strict=True))
    ours, shells = as_read_by_us_and_by_the_shell(line)
    assert ours == shells


def test_double_quotes_mean_what_they_do_to_the_shell():
    lines = [r'X="a\\b\c"', 'X="$HOME"/x', 'X="it\'s"', "X='a'\"$HOME\"'b'", 'X="${HOME}_$HOME.x"']
    script = "".join(f'{line}; printf "%s\\n" "$X"\n' for line in lines)
    shell = subprocess.run(["/bin/sh", "-c", script], env={"HOME": "/h"}, capture_output=True, text=True)
    assert [value_of(line, HOME="/h") for line in lines] == shell.stdout.splitlines()


@given(st.lists(st.integers(0, 120), min_size=1, max_size=8), st.integers(0, 3))
def test_ranges_keep_their_order_and_padding(starts, length):
    text = ",".join(f"{start:03}-{start + length:03}" for start in starts)
    expected = [f"n{start + step:03}.ib" for start in starts for step in range(length + 1)]
    assert expand(f"n[{text}].ib,login") == [*expected, "login"]


def test_a_list_of_cores():
    assert parse_cores("0,2-5\n") == [0, 2, 3, 4, 5]
    for text in ("", "1,1", "3-1", "0-99999", "a"):
        with pytest.raises(InputError, match="0,2-5"):
            parse_cores(text)


def test_fuzzed_and_outsized_input_is_read_or_refused_within_a_cap_on_time_and_memory(tmp_path):
    command = [sys.executable, Path(__file__).parents[2] / "support" / "launcher_fuzz.py", "1", "500"]
    command += ["outsized"] * IS_THOROUGH
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert len(outcomes) == 10
    assert min(outcomes.values()) >= 20, "each parser must both read and refuse some"
