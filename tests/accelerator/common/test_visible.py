import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.accelerator import AcceleratorError
from rankwise.accelerator._common.visible import entries, narrow

ids = st.integers(0, 15).map(str) | st.uuids().map("GPU-{}".format) | st.uuids().map("MIG-{}".format)


@pytest.mark.parametrize(
    ("value", "expected"),
    [("", []), ("-1", []), (" 2, 4 ,", ["2", "4"]), ("0,-1,2", ["0"]), ("0.0,0.1", ["0.0", "0.1"])],
)
def test_a_list_is_read_as_the_drivers_read_it(value, expected):
    assert entries(value) == expected


@given(st.lists(ids, min_size=1, unique=True), st.data())
def test_numbers_are_places_in_the_inherited_list(inherited, data):
    places = data.draw(st.lists(st.integers(0, len(inherited) - 1), unique=True))
    env = {"LIST": ", ".join(inherited)}
    narrow(env, ["LIST"], places)
    assert env == {"LIST": ",".join(inherited[place] for place in places)}


@pytest.mark.parametrize("device", [2, -1, "GPU-c"])
def test_a_device_outside_the_inherited_list_is_refused_and_nothing_changes(device):
    env = {"LIST": "GPU-a,GPU-b"}
    with pytest.raises(AcceleratorError, match="LIST='GPU-a,GPU-b' lists only 2"):
        narrow(env, ["LIST"], ["GPU-b", device])
    assert env == {"LIST": "GPU-a,GPU-b"}
