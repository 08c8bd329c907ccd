import codecs
import re
from pathlib import Path

import msgspec
import pytest

from cacheproxy._daemon.config.sources import load_settings
from cacheproxy._daemon.config.table import SETTINGS, Settings
from cacheproxy._daemon.settings import OriginSettings, ServiceSettings
from cacheproxy._launch.requested import flags_from_keywords
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.sizes import show_size
from tests.support.daemons import settings_from

PAGE = Path(__file__).parents[3] / "docs" / "settings.md"
FILE = 'cache-size = "2GB"\nttl = 5\nallow = ["s3://data/é/"]\nserve_stale = true\n'


def refusal(*flags, **environment):
    with pytest.raises(InvalidRequestError) as caught:
        settings_from(*flags, environment=environment)
    return str(caught.value)


@pytest.fixture
def config(tmp_path):
    def write(content):
        path = tmp_path / "cacheproxy.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return f"--config={path}"

    return write


def test_the_defaults_are_loopback_and_the_users_cache_folder(monkeypatch):
    monkeypatch.setattr("cacheproxy._daemon.config.machine.cores", lambda: 2)
    monkeypatch.setattr("cacheproxy._daemon.config.machine.memory_bytes", lambda: 8 * 2**30)
    settings = settings_from(environment={"XDG_CACHE_HOME": "/caches"})
    listeners = [settings.listen, settings.s3_listen, settings.gcs_listen]
    assert list(map(str, listeners)) == [f"127.0.0.1:{port}" for port in (8470, 8471, 8472)]
    assert settings.service == ServiceSettings(
        cache_dirs=(Path("/caches/cacheproxy"),),
        most_fill_memory_bytes=2**30,
        max_cached_blocks=2**30 // 150,
    )


def test_flags_win_then_variables_then_the_file(config):
    environment = {"CACHEPROXY_TTL": "7s", "CACHEPROXY_CACHE_SIZE": "3GB", "CACHEPROXY_ALLOW": ""}
    service = settings_from(config(FILE), "--cache-size=40%", environment=environment).service
    assert (service.cache_bytes, service.cache_share) == (None, 0.4)
    assert service.ttl_s == 7
    assert service.allow == ("s3://data/é/",)
    assert service.serve_stale
    assert not settings_from(config(FILE), "--no-serve-stale").service.serve_stale


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + FILE.encode(),
        FILE.replace("\n", "\r\n").encode(),
        FILE.replace("\n", "\r").encode(),
        FILE.replace("\n", "\r\n").encode("utf-16"),
        FILE.replace("cache-size", "CACHE_SIZE").replace("serve_stale", "serve-stale").encode(),
    ],
    ids=["bom", "crlf", "cr", "utf-16", "spelling"],
)
def test_a_file_means_the_same_however_it_was_saved(config, saved):
    assert settings_from(config(saved)) == settings_from(config(FILE))


def test_a_relative_path_in_a_file_starts_from_that_file(config, tmp_path):
    path = config('cache-dir = "cache"').partition("=")[2]
    settings = settings_from(environment={"CACHEPROXY_CONFIG": path})
    assert settings.service.cache_dirs == (tmp_path / "cache",)


def test_a_variable_holds_several_prefixes_whose_keys_may_hold_separators():
    settings = settings_from(environment={"CACHEPROXY_ALLOW": "s3://a/x, y/,gs://b s3://c/d"})
    assert settings.service.allow == ("s3://a/x, y/", "gs://b/", "s3://c/d")


@pytest.mark.parametrize(
    ("flag", "field", "value"),
    [
        ("--cache-size=420MB", "cache_bytes", 420 * 10**6),
        ("--cache-size=100GiB", "cache_bytes", 100 * 2**30),
        ("--cache-size=1.1 tb", "cache_bytes", 11 * 10**11),
        ("--cache-size=100%", "cache_share", 1),
        ("--min-free=0", "min_free_bytes", 0),
        ("--ttl=0", "ttl_s", 0),
        ("--ttl=250ms", "ttl_s", 0.25),
        ("--job-idle=2h", "job_idle_s", 7200),
        ("--prefetch-bandwidth=200MB/s", "prefetch_bytes_per_s", 2 * 10**8),
        ("--max-blocks=1_000", "max_cached_blocks", 1000),
        ("--eviction=LRU", "eviction", "lru"),
    ],
)
def test_values_take_units(flag, field, value):
    assert getattr(settings_from(flag).service, field) == value


@pytest.mark.parametrize(
    ("text", "address"),
    [("9000", "127.0.0.1:9000"), ("localhost:0", "127.0.0.1:0"), ("[::1]:80", "[::1]:80")],
)
def test_addresses_have_short_forms(text, address):
    assert str(settings_from(f"--listen={text}").listen) == address


@pytest.mark.parametrize(
    ("flag", "text", "cure"),
    [
        ("--cache-size", "lots", "420MB"),
        ("--cache-size", "100", "at least 1MB"),
        ("--cache-size", "101%", "100%"),
        ("--cache-size", "-1GB", "420MB"),
        ("--ttl", "nan", "60s"),
        ("--read-deadline", "0s", "above zero"),
        ("--prefetch-requests", "0", "above zero"),
        ("--eviction", "fifo", "planned, lru"),
        ("--listen", "0.0.0.0:8470", "loopback"),
        ("--s3-listen", "[::]:8471", "loopback"),
        ("--listen", "127.0.0.1:70000", "127.0.0.1:8470"),
        ("--listen", "off", "127.0.0.1:8470"),
        ("--s3-endpoint", "minio:9000", "http://"),
        ("--gcs-endpoint", "http://host:port", "http://"),
        ("--allow", "data/train", "s3://bucket/folder/"),
        ("--allow", "", "s3://bucket/folder/"),
        ("--cache-dir", "", "path"),
        ("--gcs-listen", "192.0.2.1:8472", "--token-file"),
        ("--listen", "unix:", "path"),
        ("--socket-mode", "rw", "660"),
        ("--socket-mode", "432", "660"),
        ("--allow-host", "*", "*.example.com"),
        ("--allow-host", "cache:8470", "no port"),
        ("--token-file", "/dev/null", "at least 16"),
        ("--config", "/dev/zero", "longer than 1MiB"),
        ("--config", "/", "Is a directory"),
    ],
)
def test_a_bad_value_names_its_flag_and_the_cure(flag, text, cure):
    message = refusal(f"{flag}={text}")
    assert message.startswith(f"{flag} cannot be {text!r}: ")
    assert cure in message


def test_a_password_in_an_endpoint_is_refused_and_not_repeated():
    assert "hunter2" not in refusal("--s3-endpoint=http://me:hunter2@127.0.0.1:9000")


def test_a_token_given_in_place_of_its_file_is_not_repeated():
    message = refusal("--token-file=hunter2-hunter2-hunter2")
    assert "No such file" in message
    assert "hunter2" not in message


def test_a_token_lets_the_daemon_listen_beyond_loopback(tmp_path):
    (tmp_path / "token").write_text("0123456789abcdef\r\n", encoding="utf-8-sig")
    settings = settings_from("--listen=0.0.0.0:8470", f"--token-file={tmp_path / 'token'}")
    assert (list(settings.beyond_loopback()), settings.token) == (["listen"], "0123456789abcdef")


@pytest.mark.parametrize("text", ["unix:/run/c.sock", "unix:///run/c.sock"])
def test_a_unix_socket_leaves_no_port_open_unless_asked(text):
    settings = settings_from(f"--listen={text}", "--gcs-listen=9000")
    assert (settings.listen, settings.s3_listen) == (Path("/run/c.sock"), None)
    assert settings.gcs_listen.port == 9000


def test_a_key_needs_its_certificate():
    assert "--tls-cert" in refusal("--tls-key=key.pem")


def test_a_bad_or_misspelt_variable_is_named():
    assert "CACHEPROXY_ANONYMOUS cannot be 'maybe'" in refusal(CACHEPROXY_ANONYMOUS="maybe")
    assert "did you mean CACHEPROXY_ALLOW?" in refusal(CACHEPROXY_ALOW="s3://data/")


def test_other_programs_variables_are_left_alone():
    names = ["URL", "PORT", "SERVICE_HOST", "PORT_8470_TCP", "TIMEOUT", "TOKEN", "CA_FILE"]
    environment = {f"CACHEPROXY_{name}": "x" for name in names}
    assert settings_from(environment=environment) == settings_from()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('cache-sise = "1GB"', "did you mean cache-size?"),
        ("zebra = 1", "--help"),
        ("cache-size = 1GB", "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("[cache]\nsize = 1", "top level"),
        ("ttl = [1]", "one value"),
        ("ttl = true", "60s"),
        ("cache-dir = 5", "quotes"),
        ("allow = []", "empty"),
        ("job-idle = 1\njob_idle = 2", "twice"),
        (b'cache-dir = "\xe9"', "UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_the_cure(config, content, words):
    message = refusal(config(content))
    assert "cacheproxy.toml" in message
    assert words in message


def test_every_field_has_a_setting():
    owners = (Settings, ServiceSettings, OriginSettings)
    fields = {field.name for owner in owners for field in msgspec.structs.fields(owner)}
    derived = {"service", "origin", "cache_share", "own_ports", "buckets", "table"}
    derived |= {"location", "locations", "most_fill_memory_bytes"}
    assert fields - derived == {setting.field for setting in SETTINGS.values()}


def test_a_default_written_as_the_help_shows_it_changes_nothing():
    variables = {s.variable: s.default for s in SETTINGS.values() if s.unset is None}
    assert settings_from(environment=variables) == settings_from()


def test_the_page_lists_every_setting_as_the_help_does(config):
    page = PAGE.read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(--.*?)` \| (.*?) \| (.*?) \|$", page, re.MULTILINE)
    assert rows == [
        (f"{s.flag} {s.kind.placeholder}".strip(), s.default, s.help) for s in SETTINGS.values()
    ]
    example = re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1]
    assert settings_from(config(example)).service.cache_share == 0.8


@pytest.mark.parametrize(
    ("size", "text"),
    [(0, "0B"), (999, "999B"), (2**30, "1GiB"), (1_234_567, "1.23MB"), (999_999_999, "1GB")],
)
def test_sizes_are_shown_in_the_units_that_settings_take(size, text):
    assert show_size(size) == text


def test_several_cache_folders_come_from_flags_a_variable_the_file_or_keywords(config):
    both = (Path("/a:b"), Path("/c"))
    for settings in (
        settings_from("--cache-dir=/a:b", "--cache-dir=/c", "--cache-dir=/c/"),
        settings_from(environment={"CACHEPROXY_CACHE_DIR": "/a:b:/c"}),
        settings_from(config('cache-dir = ["/a:b", "/c"]')),
        load_settings(flags_from_keywords({"cache_dir": [Path("/a:b"), b"/c"]}), {}),
    ):
        assert settings.service.cache_dirs == both
    one = load_settings(flags_from_keywords({"cache_dir": Path("/c")}), {})
    assert one.service.cache_dirs == both[1:]
    assert "is not text" in refusal(config('cache-dir = ["/a", 5]'))
    assert "too many" in refusal(*(f"--cache-dir=/{number}" for number in range(257)))
