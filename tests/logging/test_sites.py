"""Where a call was made."""

from rankwise.logging._model.records import MAX_SITES
from rankwise.logging._recording.sites import Sites

NOW = 10**12
PROGRAM = """
def helper():
    return library(sites, now)
def step():
    return helper(), helper(), [
        helper() for _ in range(1)][0]
"""


def program(sites, name="/code/train.py"):
    library, scope = {}, {"sites": sites, "now": NOW}
    source = "def start(sites, now): return sites.look_up(now)\ndef call(*args): return start(*args)"
    exec(compile(source, "/env/site-packages/torch/calls.py", "exec"), library)
    exec(compile(PROGRAM, name, "exec"), scope | {"library": library["call"]}, defined := {})
    defined["step"].__globals__.update(defined)
    return defined["step"]


def test_a_site_is_the_users_innermost_frames_and_tells_a_helpers_callers_apart():
    sites = Sites()
    first, same_line, other_line = program(sites)()
    assert first == same_line != other_line
    assert sites.table[first][-2:] == ("/code/train.py:5 in step", "/code/train.py:3 in helper")


def test_beyond_the_tables_size_a_call_has_no_site_rather_than_a_wrong_one():
    sites = Sites()
    codes = [program(sites, f"/code/{number}.py")()[0] for number in range(MAX_SITES)]
    assert (len(sites.table), codes[-1]) == (MAX_SITES, 0)
    assert all(f"/{number}.py:" in sites.table[code][-1] for number, code in enumerate(codes) if code)


def test_after_a_burst_of_calls_the_next_look_up_must_wait():
    sites = Sites()
    step, steps = program(sites), 0
    while sites.due <= NOW:
        step()
        steps += 1
    assert 100 < steps < 1000
