"""The tiers alone: the files' format, the size, and what goes wrong with a disk."""

import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from playhead import SettingsError
from playhead.core.cache.transfer import Key, Piece
from playhead.core.tiers import disk, entry_format
from playhead.core.tiers.disk import DiskTier, claim_folder
from playhead.core.tiers.tier import HostTier

GOLDEN = Path(__file__).parents[2] / "golden/prefixes/1.entry"
MODEL, OTHER = "a" * 64, "b" * 64


def piece(number, width=4000):
    contents = (np.arange(2 * (width // 2)) + number).astype(np.uint8).reshape(2, -1)
    return Piece(Key(number, 1, number.to_bytes(32)), contents, lag=3)


def put(tier, *numbers, stamp=None):
    tier.put([*map(piece, numbers)], {piece(n).key: stamp or n for n in numbers})


def held(tier, numbers):
    return [number for number in numbers if tier.get(piece(number).key)]


def entries(folder):
    return sorted(folder.glob("playhead-prefixes/*/*"))


@pytest.fixture
def tier(tmp_path):
    return DiskTier(claim_folder(str(tmp_path)), MODEL, 10 * 4096)


def test_version_1_is_written_and_read_as_it_was():
    small, file = piece(7, 8), GOLDEN.read_bytes()
    assert entry_format.header_of(small) + small.contents.tobytes() == file
    read = entry_format.decode(small.key, np.frombuffer(file, np.uint8))
    assert (read.lag, read.contents.tolist()) == (3, [[7, 8, 9, 10], [11, 12, 13, 14]])


def test_any_changed_byte_or_length_is_a_miss():
    key, file = piece(7).key, GOLDEN.read_bytes()
    flipped = [file[:i] + bytes([file[i] ^ 1]) + file[i + 1 :] for i in range(len(file))]
    for spoilt in (*flipped, *(file[:end] for end in range(len(file))), file + bytes(2)):
        assert not entry_format.decode(key, np.frombuffer(spoilt, np.uint8))
    assert not entry_format.decode(piece(8).key, np.frombuffer(file, np.uint8))


def test_another_versions_entry_is_a_miss_and_gives_way(tier, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(entry_format, "VERSION", 2)
        put(tier, 1)
    assert not held(tier, [1])
    put(tier, 1)
    assert held(tier, [1])


@pytest.mark.parametrize("in_memory", [False, True])
def test_the_least_recently_used_go_first(tier, in_memory):
    tier = HostTier(10 * 4000) if in_memory else tier
    put(tier, *range(1, 11))
    assert tier.touch({piece(1).key: 50, piece(99).key: 50}) == [piece(99).key]
    put(tier, 11, 12)
    assert held(tier, range(1, 13)) == [1, *range(4, 13)]


def test_writers_of_two_models_share_the_size_and_flush_only_their_own(tier, tmp_path):
    other = DiskTier(claim_folder(str(tmp_path)), OTHER, 10 * 4096)
    with ThreadPoolExecutor(2) as threads:
        work = [(tier, range(1, 60, 2)), (other, range(2, 60, 2))]
        [*threads.map(lambda each: [put(each[0], n) for n in each[1]], work)]
    assert 8 <= len(entries(tmp_path)) <= 10
    put(tier, 70)
    put(other, 70)
    tier.clear()
    assert (held(tier, range(80)), held(other, [70])) == ([], [70])


def test_what_a_crash_leaves_is_cleared_away_and_nothing_of_the_users(tier, tmp_path):
    put(tier, *range(1, 10))
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "playhead-prefixes/partial").write_bytes(bytes(100))
    (tmp_path / "playhead-prefixes/used").write_bytes(b"0")
    put(tier, *range(10, 15))
    assert len(entries(tmp_path)) <= 10
    assert held(tier, [14])
    assert not (tmp_path / "playhead-prefixes/partial").exists()
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_full_disk_is_reported_once_and_writing_resumes(tier, monkeypatch, caplog):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    put(tier, 1)
    monkeypatch.setattr(disk, "_PAUSE_SECONDS", 0)
    with monkeypatch.context() as full:
        full.setattr(disk, "header_of", fail)
        put(tier, 2)
        put(tier, 3)
    put(tier, 4)
    assert held(tier, range(5)) == [1, 4]
    assert caplog.text.count("No space left") == 1


def test_every_file_is_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        put(DiskTier(claim_folder(str(tmp_path / "new")), MODEL, 1 << 20), 1)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o600, 0o700}


def test_a_partial_file_is_never_written_through(tier, tmp_path):
    (tmp_path / "other").write_text("kept")
    (tmp_path / "playhead-prefixes/partial").symlink_to(tmp_path / "other")
    put(tier, 1)
    assert (held(tier, [1]), (tmp_path / "other").read_text()) == ([1], "kept")


def test_nothing_is_written_once_the_folder_is_another_users(tier, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    put(tier, 1)
    assert not [*tmp_path.glob("playhead-prefixes/*")]
    assert "belongs to another user" in caplog.text


def test_nothing_is_read_once_the_folder_is_another_users(tier, tmp_path, monkeypatch, caplog):
    put(tier, 1)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert (held(tier, [1]), len(entries(tmp_path))) == ([], 1)
    assert "belongs to another user" in caplog.text


def test_a_folder_that_cannot_be_used_is_refused_by_name(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(SettingsError, match=r"--hicache-dir .*cannot keep a cache there"):
        claim_folder(str(tmp_path / "file"))
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(SettingsError, match="belongs to another user"):
        claim_folder(str(tmp_path))
