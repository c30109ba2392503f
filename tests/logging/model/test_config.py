import json
from pathlib import Path

import pytest

from rankwise.logging._model.config import updated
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
        TEXT.replace("zero", "zéro").encode("cp1252"),
    ],
)
def test_a_config_is_read_as_people_save_it(tmp_path, data):
    (tmp_path / "ds.json").write_bytes(data)
    assert (
        updated(Settings(), tmp_path / "ds.json") == updated(Settings(), str(tmp_path / "ds.json")) == WANTED
    )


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
        (TEXT.replace("true", "True"), "ds.json, line 4, column 14: not valid JSON"),
        ('{"comms_logger": true}', "comms_logger is True; expected a block"),
        ('{"comms_logger": {}, "comms_logger": {"debug": true}}', "two different"),
        ("[]", "expected a dict"),
        ("", "line 1, column 1"),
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
