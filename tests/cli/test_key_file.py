"""`--api-key-file`: what it may hold, and how it is refused."""

from hashlib import sha256
from pathlib import Path

import pytest

from playhead import SettingsError
from playhead.cli.key_file import KeyFileReader
from playhead.server.http.access import Access
from playhead.server.http.keys import Key

GOLDEN = Path(__file__).parents[1] / "golden/keys.yaml"


def read(tmp_path, content):
    (tmp_path / "keys").write_bytes(content)
    return KeyFileReader(str(tmp_path / "keys"), Access(admin_key="root").fixed_keys).keys.table


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_version_1_is_read_however_it_was_saved(tmp_path, encoding, newline):
    globex = Key("globex", frozenset({"globex"}), True, None, None, False)
    expected = {
        b"sk-acme": Key("acme", frozenset({"support", "acme/*"}), False, 600, 100_000, False),
        b"0123": globex,
        b"secret": globex,
        b"sk-metrics": Key("prometheus", frozenset(), False, None, None, True),
    }
    table = read(tmp_path, GOLDEN.read_text().replace("\n", newline).encode(encoding))
    assert table == {sha256(secret).digest(): key for secret, key in expected.items()}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "must have `keys:`"),
        ("hunter2", "must have `keys:`"),
        ("keys:", "or {} for none"),
        ("version: 2\nkeys: {}", "version 1"),
        ("keys: {a: hunter2}", "NAME: VALUE"),
        ("keys: {a: {key: }}", "one word"),
        ("keys: {a: {key: null}}", "one word"),
        ("keys: {a: {adapters: [x]}}", "`key` is missing"),
        ("keys: {a: {key: hunter2, adapter: [x]}}", "a key's fields are"),
        ("keys: {a: {key: hunter2, adapters: }}", "list adapters"),
        ("keys: {a: {key: hunter2, adapters: [a*b]}}", "list adapters"),
        ("keys: {a: {key: hunter2, tokens_per_minute: 0}}", "a rate is"),
        ("keys: {a: {key: hunter2, base_model: hunter2}}", "true or false"),
        ("keys: {a: {key: 'sha256:hunter2'}}", "64 hexadecimal"),
        ("keys:\n a: {key: hunter2}\n b: {key: hunter2}", "line 3: this key is given twice"),
        ("keys:\n a: {key: hunter2}\n a: {key: other}", "line 3: this name is given twice"),
        ("keys: {a: {key: root}}", "given twice"),
        ("keys: {admin: {key: hunter2}}", "not admin"),
        ("keys: {a: {key: 'hunter2}}", "line 1"),
        ("keys: {a: {key: *hunter2}}", "line 1"),
        ("keys: {a: {key: !hunter2!x y}}", "line 1"),
        ("keys:\n\ta: {key: hunter2}", "a tab"),
        ("[" * 600, "recursion"),
    ],
    ids=lambda value: value[:50],
)
def test_a_bad_file_is_refused_without_quoting_a_secret(tmp_path, text, problem):
    with pytest.raises(SettingsError, match="--api-key-file") as error:
        read(tmp_path, text.encode())
    assert problem in str(error.value)
    assert "hunter2" not in str(error.value)
