import pytest

from mera.core.errors import InputError
from mera.workload.folder import create_workload, settings_text
from mera.workload.settings import Settings, load_settings


def load(tmp_path, text, encoding="utf-8", **environment):
    (tmp_path / "mera.toml").write_bytes(text.encode(encoding))
    return load_settings(tmp_path / "mera.toml", environment)


def test_the_written_file_works_unedited_and_is_never_overwritten(tmp_path):
    folder = tmp_path / 'my "agent"'
    create_workload(folder, settings_text(folder))
    settings = load_settings(folder / "mera.toml", {})
    assert (settings.workload.name, settings.gate, settings.prices) == ("my-agent-", Settings().gate, Settings().prices)
    with pytest.raises(InputError, match="already exists"):
        create_workload(folder, "")


def test_a_gpu_gets_a_larger_student(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "SmolLM2-135M-Instruct" in settings_text(tmp_path)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Any'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert "Qwen3-1.7B" in settings_text(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_environment_wins_over_the_file(tmp_path, encoding):
    environment = {
        "MERA_TRAIN__MAX_MINUTES": "2.5",
        "MERA_VERIFY__CHECKS": "a:b, c:d",
        "MERA_VERIFY__GRADES": '["e:f"]',
    }
    settings = load(tmp_path, "[train]\r\nmax_minutes = 9\r\nrank = 4\r\n", encoding, **environment)
    assert (settings.train.max_minutes, settings.train.rank) == (2.5, 4)
    assert (settings.verify.checks, settings.verify.grades) == (("a:b", "c:d"), ("e:f",))


@pytest.mark.parametrize(
    ("text", "environment", "message"),
    [
        ("[train]\nmax_minuts = 1", {}, "unknown setting train.max_minuts. Did you mean train.max_minutes?"),
        ("[trian]\nrank = 1", {}, "Did you mean train.rank?"),
        ("max_minutes = 1", {}, "Did you mean encoder.max_minutes or skills.max_minutes or train.max_minutes"),
        ("[zzz]\nqqq = 1", {}, "unknown setting zzz.qqq. Remove it"),
        ("", {"MERA_GATE__MARGIN": "1"}, "MERA_GATE__MARGIN: unknown setting gate.margin"),
        ("[gate]\nmax_quality_drop = 2", {}, "gate.max_quality_drop is 2, but it should be less than or equal to 1"),
        ("[workload]\nname = 'my agent'", {}, "but it must be 1 to 100 letters"),
        ("", {"MERA_TEACHER__BASE_URL": "localhost:8001"}, "but it must be an address such as http://"),
        ("[services]\nstore = 'bucket'", {}, "but it must be an address such as s3://"),
        ("[hosted]\nmodels = [' ']", {}, "but it must not be blank"),
        ("[train]\nmax_minutes = inf", {}, "finite"),
        ("[train\n", {}, "line 1"),
    ],
)
def test_a_wrong_setting_is_named_with_the_next_step(tmp_path, text, environment, message):
    with pytest.raises(InputError) as error:
        load(tmp_path, text, **environment)
    assert message in str(error.value)


def test_passwords_in_addresses_are_not_logged(tmp_path):
    settings = load(tmp_path, "", MERA_TEACHER__BASE_URL="http://me:hunter2@localhost/v1?key=hunter2")
    assert settings.for_logging()["teacher.base_url"] == "http://localhost/v1"
