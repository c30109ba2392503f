import base64
import json
from pathlib import Path

import pytest

from rankwise.logging._model.config import updated
from rankwise.logging._model.operations import CODES
from rankwise.logging._model.settings import Settings

TEXT = (
    '{\n "zero": {"stage": 2},\n "comms_logger": {\n  "enabled": true,\n  "prof_ops": ["all_reduce"]\n }\n}\n'
)
WANTED = Settings(enabled=True, prof_ops=frozenset({"all_reduce"}))


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("true", '"true"').encode(),
        TEXT.replace("true", '" True "').encode(),
        TEXT.replace('["all_reduce"]', '"all_reduce"').encode(),
        TEXT.replace("true,", "true, // on\n# or off\n/* then,\n these */").encode(),
        TEXT.replace("true,", "true").encode(),
        TEXT.replace('"]', '",],').encode(),
        b"comms_logger: {\n enabled: True\n prof_ops: ['all_reduce']\n}",
        TEXT.replace("zero", "zéro").encode("cp1252"),
    ],
)
def test_a_config_is_read_as_people_save_it(tmp_path, data):
    (tmp_path / "ds.json").write_bytes(data)
    assert (
        updated(Settings(), tmp_path / "ds.json") == updated(Settings(), str(tmp_path / "ds.json")) == WANTED
    )


@pytest.mark.parametrize("encode", [base64.urlsafe_b64encode, base64.b64encode, base64.encodebytes])
@pytest.mark.parametrize("comment", ["", "# ???>>>~~~\n"])
def test_a_config_may_be_base64(encode, comment):
    encoded = encode((comment + TEXT).encode())
    for config in (encoded, encoded.decode(), encoded.decode().rstrip("=\n")):
        assert updated(Settings(), config) == WANTED


@pytest.mark.parametrize("length", [48, 49, 50])
def test_a_damaged_base64_config_is_not_echoed(length):
    damaged = base64.urlsafe_b64encode(TEXT.encode()).decode()[:length]
    with pytest.raises(ValueError, match="base64") as error:
        updated(Settings(), damaged)
    assert damaged[:24] not in str(error.value)


@pytest.mark.parametrize(
    "entries",
    [
        ["allreduce", "AllGather"],
        ["All-Reduce", "torch.distributed.all_gather"],
        "all_reduce, all_gather",
        "all_reduce all_gather",
        ["all reduce;allgather"],
        "['all_reduce', 'all_gather']",
    ],
)
def test_prof_ops_is_read_as_meant(entries, caplog):
    settings = updated(Settings(), {"comms_logger": {"prof_all": False, "prof_ops": entries}})
    assert (settings.prof_ops & CODES.keys(), caplog.text) == ({"all_reduce", "all_gather"}, "")


def test_a_log_name_stays_as_it_is_and_a_misspelt_operation_draws_a_warning(caplog):
    labels = {"my barrier", "grad_all_reduce", "loss.reduce", "all_reduse"}
    assert updated(Settings(), None, prof_all=False, prof_ops=labels).prof_ops == labels
    (warning,) = caplog.messages
    assert "'all_reduse'" in warning
    assert "Did you mean 'all_reduce'?" in warning
    assert {"a, b", "a", "b"} == updated(Settings(), None, prof_ops="a, b").prof_ops


def test_the_variable_wins_over_a_disabled_block_but_not_over_a_keyword(monkeypatch):
    logging = Settings(enabled=True, log_dir=Path("/logs"))
    disabled = {"comms_logger": {"enabled": False, "prof_all": False}}
    assert not updated(logging, disabled).enabled
    monkeypatch.setenv("RANKWISE_LOG_DIR", "/logs")
    assert updated(logging, disabled) == logging
    assert not updated(logging, disabled, enabled=False).enabled
    assert not updated(logging, {"comms_logger": {"enabled": True, "prof_all": False}}).prof_all


def test_keywords_override_the_block_and_none_changes_nothing():
    settings = updated(Settings(), json.loads(TEXT), enabled=False, verbose="yes", debug=None, window=5)
    assert settings == Settings(prof_ops=WANTED.prof_ops, verbose=True, window=5)
    assert updated(settings, None, enabled=None, prof_ops=None) == settings
    assert updated(settings, {"fp16": {}}) == settings
    assert updated(WANTED, {"comms_logger": {"enabled": "false"}}) == Settings()


def test_a_log_folder_switches_logging_on_and_survives_a_change_of_directory():
    settings = updated(Settings(), None, log_dir="logs")
    assert (settings.enabled, settings.log_dir) == (True, Path.cwd() / "logs")
    assert updated(settings, {"comms_logger": {"verbose": True}}).enabled
    assert not updated(Settings(), None, log_dir="logs", enabled=False).enabled


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (
            TEXT.replace("prof_ops", "prof_op"),
            r"ds.json, in comms_logger: 'prof_op' .* Did you mean 'prof_ops'\?",
        ),
        (
            TEXT.replace("true", '"maybe"'),
            "ds.json, in comms_logger: enabled is 'maybe'; expected true or false",
        ),
        (TEXT.replace('"all_reduce"', "3"), r"prof_ops is \[3\]; expected a name or a list"),
        (TEXT.replace("true", "True"), "enabled is 'True,'; expected true or false"),
        (TEXT.replace('"enabled":', '"enabled"'), "ds.json, line 4, column 13: not valid JSON"),
        (TEXT + "/* the end", r"ends inside a /\* comment"),
        (TEXT.replace("2", "1e999"), "too large a number"),
        ('{"comms_logger": true}', "comms_logger is True; expected a block"),
        ('{"comms_logger": {}, "comms_logger": {"debug": true}}', "two different"),
        ("[]", "expected a dict"),
        ("", "ds.json is empty"),
        pytest.param("[" * 200_000, "ds.json", id="nested"),
        pytest.param(" " * (16 * 2**20 + 1), "larger than 16 MB", id="huge"),
        (None, "Cannot read the config file .*ds.json: No such file"),
    ],
)
def test_a_bad_config_names_the_place(tmp_path, text, complaint):
    if text is not None:
        (tmp_path / "ds.json").write_text(text)
    with pytest.raises(ValueError, match=complaint):
        updated(Settings(), tmp_path / "ds.json")


@pytest.mark.parametrize("keywords", [{"window": 0}, {"window": 10**9}, {"window": True}, {"log_dir": ""}])
def test_a_bad_keyword_is_named(keywords):
    with pytest.raises(ValueError, match=rf"configure\(\): {next(iter(keywords))} is"):
        updated(Settings(), None, **keywords)


@pytest.mark.parametrize("config", [{"comm_logger": {"enabled": True}}, {"enabled": True}])
def test_settings_outside_the_block_draw_a_warning(config, caplog):
    assert updated(Settings(), config) == Settings()
    assert "comms_logger" in caplog.text
