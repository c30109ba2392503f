"""No string or comment of the program gets into a log, or from an older log into a report."""

import itertools
import json
import random
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from rankwise._common import masking, process
from rankwise.logging._storage.reader import read_run

names = itertools.count()


def lines_of(tmp_path, source):
    (path := tmp_path / f"{next(names)}.py").write_text(source, encoding="utf-8")
    return [masking.source_line(str(path), number + 1) for number in range(source.count("\n") + 1)]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("login('é', rb'x\\'y', n=2)  # it's x", ['login("...", "...", n=2)']),
        ("get(f'x{a!r:>{b}}#', u\"x\")", ['get("...", "...")']),
        ('run(f"""x\nx {wait()} x\nx""", 1)', ['run("..."', '"..."', '"...", 1)']),
        ("run('x\\\nx'.strip())", ['run("..."', '"...".strip())']),
        ("a = 1\r\nb = 'x'\r\n\x0c\nc = 'x'", ["a = 1", 'b = "..."', "", 'c = "..."']),
        ("a = 1\nb = 'x\nc = 2", ["a = 1", "", ""]),
        ("a = 1\nb = '''x\nx", ["a = 1", "", ""]),
        *[('get(f"{keys["x"]}x")', ['get("...")'])] * (sys.version_info >= (3, 12)),
    ],
)
def test_strings_and_comments_are_masked_and_the_code_is_kept(tmp_path, source, expected):
    assert lines_of(tmp_path, source) == expected


def test_no_mix_of_strings_leaks_even_from_a_file_that_is_cut_short(tmp_path):
    dice = random.Random(0)

    def string():
        quote = dice.choice(["'", '"', "'''", '"""'])
        pieces = ["SECRET", "#", " ", "\\\\", "\\" + quote[0], "'\""[quote[0] == "'"], "{code}", "\\\n"]
        body = "".join(dice.choices(pieces + ["\n"] * (len(quote) == 3), k=dice.randrange(8)))
        return dice.choice(["", "f", "b", "r", "Rb", "fR"]) + quote + body + quote

    for _ in range(150):
        source = "".join(f"call({string()}, {string()})  # SECRET '\n" for _ in range(3))
        compile(source, "", "exec")
        whole = "".join(lines_of(tmp_path, source))
        assert whole.count("call(") == 3
        assert "SEC" not in whole + "".join(lines_of(tmp_path, source[: dice.randrange(len(source))]))


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("int('swordfish')", "ValueError: invalid literal for int() with base 10: '...'"),
        ("key = 'Tr0ub4dor'; raise OSError(f'{key} was refused')", "OSError: ... was refused"),
        ("import os; raise OSError('no ' + os.environ['HF_TOKEN'])", "OSError: no ..."),
        ("raise OSError('at https://me:pw@host/a?sig=1 now')", "OSError: at https://...@host/a?... now"),
        (
            "raise OSError('sent Authorization: Bearer a.b, --api-key c')",
            "OSError: sent Authorization: ... --api-key ...",
        ),
        ("raise OSError('bad sk-' + 'a1' * 12)", "OSError: bad sk-..."),
        ("mode = 'training'; raise OSError('training hit 5 tokens')", "OSError: training hit 5 tokens"),
        ("None.shape", "AttributeError: 'NoneType' object has no attribute 'shape'"),
        ("e = OSError('disk'); e.__notes__ = ['a note']; raise e", "OSError: disk"),
        ("exec('login(\"x\") 1')", "SyntaxError: invalid syntax"),
    ],
)
def test_an_exception_keeps_its_meaning_but_no_credential(tmp_path, monkeypatch, statement, expected):
    monkeypatch.setenv("HF_TOKEN", "from-the-shell")
    (path := tmp_path / "job.py").write_text(statement)
    with pytest.raises(Exception) as caught:  # noqa: PT011
        runpy.run_path(str(path))
    stack, text = process.fatal_exception(caught.value.with_traceback(caught.tb.tb_next))
    assert text == expected
    assert "'" not in "".join(stack)


def test_the_lines_of_an_older_log_are_masked_as_it_is_read(tmp_path):
    shutil.copytree(Path(__file__).parent / "samples" / "version-1", tmp_path, dirs_exist_ok=True)
    lines = {
        "login('x', \"x\")  # x's": ': login("...")',
        "sleep(1)": ": sleep(1)",
        "x {wait()} x": "",
        'x""".strip()': "",
        "login('x": "",
        "get('x#x')": "",
    }
    state = json.loads((path := next(tmp_path.glob("*/rank1.json"))).read_text())
    stack = [f"a.py:1 in <module>: {line}" for line in lines]
    path.write_text(json.dumps(state | {"stack": stack, "threads": [stack], "error": "OSError: token=x"}))
    log = read_run(tmp_path).job.log_of(1)
    assert log.stack == log.threads[0] == tuple(f"a.py:1 in <module>{own}" for own in lines.values())
    assert log.error == "OSError: token=..."
