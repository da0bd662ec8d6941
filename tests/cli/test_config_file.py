"""--config files, as people and their editors write them."""

import json
import tracemalloc

import pytest

from playhead import Settings, SettingsError
from playhead.cli.flags import read_settings
from playhead.cli.main import parse

CONFIG = """# A comment.
model: from-file
max_model_len: 512
max-num-seqs: 3
enable-prefix-caching: false
enforce-eager: false
trust-remote-code: true
served-model-name: [a, b]
lora-modules:
  - {name: x, path: ./x}
speculative-config: {method: ngram}
api-key: [0123]
revision:
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_flags_and_the_command_line_wins(tmp_path, encoding):
    (file := tmp_path / "a.yaml").write_bytes(CONFIG.replace("\n", "\r\n").encode(encoding))
    args = parse(["serve", "--config", str(file)])
    expected = {
        "max_running_requests": 3,
        "max_queued_requests": 1024,
        "speculative_algorithm": "NGRAM",
    }
    assert read_settings(args) == Settings(context_length=512, disable_radix_cache=True, **expected)
    assert (args.model_path, args.served_model_name, args.api_key) == (
        "from-file",
        ["a", "b"],
        ["0123"],
    )
    assert [*map(json.loads, args.lora_paths)] == [{"name": "x", "path": "./x"}]

    args = parse(
        ["serve", "mine", "--context-length", "99", "--enable-prefix-caching", f"--config={file}"]
    )
    assert read_settings(args) == Settings(context_length=99, **expected)
    assert (args.model, args.model_path) == ("mine", None)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("- a", "must map flags"),
        ("a: [", "while parsing"),
        ("api-key:", "is empty"),
        ("api-key:\n  - a\n  -", "empty item"),
        ("api-key: false", "is empty"),
        ("enforce-eager: ture", "is a switch"),
        ("port: 1\nlora-paths:\n\t- a", "line 3 has a tab"),
        ("port:\xa01\nhost: a", "line 1 has a no-break"),
        ("```yaml\nport: 1\n```", "line 1 has a Markdown fence"),
        ("port=8000", "as in 'port: 8000'"),
        ("prot: 1", "did you mean --port"),
        ("enforce-egaer: false", "did you mean --enforce-eager"),
        ("port: 1\nport: 2", "twice"),
        ("a: &a [1]\nb: [*a, *a]", "alias"),
        ("a: !!python/object/apply:os.getcwd []", "constructor"),
    ],
)
def test_a_bad_config_file_is_refused(tmp_path, content, words):
    (file := tmp_path / "a.yaml").write_text(content, "utf-8")
    with pytest.raises(SettingsError, match=words):
        parse(["serve", "--config", str(file)])


def flags_in(path, content):
    path.write_text(content)
    return vars(parse(["serve", "--config", str(path)]))


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (
            'enable-prefix-caching: "false"\nenforce-eager: Yes',
            "--disable-radix-cache --enforce-eager",
        ),
        ("--port: '81'\nquantization: false\nenforce-eager: 0", "--port 81"),
        (
            "served-model-name: no\nrevision: 1.10\nstate-dir: off",
            "--served-model-name no --revision 1.10 --state-dir none",
        ),
        ("speculative-config.method: ngram", "-sc.method ngram"),
        ("model: &name a/b\nserved-model-name: [*name]", "--model a/b --served-model-name a/b"),
    ],
)
def test_a_value_means_what_it_would_on_the_command_line(tmp_path, content, flags):
    assert flags_in(tmp_path / "a.yaml", content) == vars(parse(["serve", *flags.split()]))


def test_text_in_a_legacy_encoding_is_refused_by_its_cause(tmp_path):
    (file := tmp_path / "a.yaml").write_bytes("served-model-name: Liège".encode("cp1252"))
    with pytest.raises(SettingsError, match="save the file as UTF-8"):
        parse(["serve", "--config", str(file)])


def test_aliases_of_a_long_value_cannot_fill_the_memory(tmp_path):
    content = f"revision: &a {'x' * 20_000}\nhf-overrides: {{k: [{'*a,' * 20_000}]}}"
    tracemalloc.start()
    try:
        with pytest.raises(SettingsError, match="larger than 1 MiB once its aliases"):
            flags_in(tmp_path / "a.yaml", content)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
