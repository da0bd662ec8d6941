"""Audio files, as libsndfile and FFmpeg write them, whole and damaged."""

import io
import random

import av
import numpy as np
import pytest
import soundfile

from playhead import RequestError
from playhead.frontend.media.audio import read_part
from tests.support.speech import as_file, as_piped, part, tone

ID3V2 = b"ID3\3\0\0\0\0\1\0" + bytes(128)
ID3V1 = b"TAG" + bytes(125)


def read(content):
    return read_part(part(content), 16000, 9)


@pytest.mark.parametrize(
    ("format", "rate", "channels", "most"),
    [
        ("WAV", 8000, 1, 0.01),
        ("FLAC", 44100, 6, 0.01),
        ("OGG", 48000, 2, 0.1),
        ("MP3", 22050, 2, 0.1),
    ],
)
def test_each_format_rate_and_channel_count_gives_the_same_sound(format, rate, channels, most):
    other = tone(9, 1, rate)[:, None] * np.linspace(-0.5, 0.5, channels) * (channels > 1)
    content = as_file(tone(3, 1, rate)[:, None] + other, rate, format)
    found, expected = read_part(part(content), 16000, 2), tone(3, 1)
    assert len(found) == 16000
    assert np.linalg.norm(found - expected) < most * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("format", "codec"),
    [("mp3", "libmp3lame"), ("flac", "flac"), ("wav", "pcm_u8"), ("ogg", "libopus")],
)
def test_a_file_that_was_written_to_a_pipe_and_so_has_no_length_is_read_whole(format, codec):
    found = read_part(part(as_piped(tone(0, 5), format, codec)), 16000, 6)
    assert 5 <= len(found) / 16000 < 5.1
    assert np.std(found) == pytest.approx(np.std(tone(0, 5)), 0.1)


def test_an_mp3_that_is_longer_than_its_header_says_is_read_whole():
    assert len(read_part(part(2 * as_file(tone(0, 2), format="MP3")), 16000, 5)) >= 4 * 16000


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.wav").write_bytes(as_file(tone(0)))
    with pytest.raises(RequestError, match="another format"):
        read_part(part(b"ffconcat version 1.0\nfile a.wav\n"), 16000, 2)


def test_a_damaged_file_is_read_or_refused(rounds):
    files = [as_file(tone(0, 0.3), format=each) for each in ("WAV", "FLAC", "OGG", "MP3")]
    refused = 0
    for seed in range(2 * rounds):
        chance = random.Random(seed)
        content = bytearray(files[seed % 4][: chance.choice([9, 60, 999, None, None])])
        content[chance.randrange(min(len(content), 90))] = chance.randrange(256)
        try:
            assert np.isfinite(read_part(part(content), 16000, 2)).all()
        except RequestError:
            refused += 1
    assert 0 < refused < 2 * rounds


@pytest.mark.parametrize("format", ["WAV", "RF64", "FLAC", "OGG", "MP3"])
def test_a_file_that_was_cut_short_is_refused(format):
    content, chance = as_file(tone(0, 4), format=format), random.Random(0)
    assert len(read(content)) == 4 * 16000
    for _ in range(20):
        with pytest.raises(RequestError, match="not valid"):
            read(content[: chance.randrange(len(content) - 400)])


@pytest.mark.parametrize("format", ["FLAC", "OGG"])
def test_one_wrong_byte_is_refused_where_the_format_has_checksums(format):
    content, chance = as_file(tone(0, 4), format=format), random.Random(0)
    for _ in range(50):
        damaged = bytearray(content)
        damaged[chance.randrange(200, len(content))] ^= 0x55
        with pytest.raises(RequestError, match="not valid"):
            read(damaged)


@pytest.mark.parametrize("format", ["FLAC", "OGG", "MP3"])
def test_tags_change_no_sound_and_hide_no_damage(format):
    content = as_file(tone(0, 4), format=format)
    assert np.array_equal(read(ID3V2 + content + ID3V1), read(content))
    with pytest.raises(RequestError, match="not valid"):
        read(ID3V2 + content[:-1000])


def test_a_wav_whose_header_counts_itself_as_sound_is_read():
    content = bytearray(as_file(tone(0)))
    at = content.index(b"data") + 4
    content[at : at + 4] = (len(content) - at + 40).to_bytes(4, "little")
    assert np.array_equal(read(content), tone(0))


def test_two_wavs_in_one_file_are_refused():
    with pytest.raises(RequestError, match="damaged"):
        read(2 * as_file(tone(0)))


def test_an_ogg_is_read_whole_when_it_is_a_chain_or_stops_after_a_page():
    content = as_piped(tone(0, 4), "ogg", "libopus")
    assert len(read(content + as_piped(tone(1, 4), "ogg", "libopus"))) >= 8 * 16000
    stopped = read(content[: content.rindex(b"OggS")])
    assert len(stopped) > 2 * 16000
    assert np.array_equal(stopped[:30_000], read(content)[:30_000])


def test_a_flac_that_was_cut_between_frames_is_refused():
    content = as_file(tone(0, 4), format="FLAC")
    with av.open(io.BytesIO(content)) as file:
        starts = [packet.pos for packet in file.demux() if packet.size]
    for start in starts[1:]:
        with pytest.raises(RequestError, match=r"of the 4\.00 s it states"):
            read(content[:start])


def test_an_mp3_with_no_stated_length_is_read_whatever_its_first_frames_suggest():
    quiet_then_loud = np.concatenate([np.zeros(32000, np.float32), tone(0, 4)])
    content = as_file(quiet_then_loud, format="MP3").replace(b"Xing", bytes(4), 1)
    assert len(read(content)) >= 6 * 16000


def test_an_opus_file_is_refused_whichever_page_is_damaged():
    content = as_piped(tone(0, 4), "ogg", "libopus")
    for at in range(500, len(content), len(content) // 9):
        with pytest.raises(RequestError, match="damaged"):
            read(content[:at] + bytes([content[at] ^ 0x55]) + content[at + 1 :])


def test_an_opus_file_of_small_pages_is_refused_whichever_is_damaged():
    """A call is recorded with a page for each packet."""
    file = io.BytesIO()
    with av.open(file, "w", "ogg", options={"page_duration": "20000"}) as container:
        stream = container.add_stream("libopus", rate=16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(tone(0, 2)[None], "flt", "mono")
        frame.rate = 16000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    content = file.getvalue()
    assert len(read(content)) == 2 * 16000
    page = content.index(b"OggS", len(content) // 2)
    for at in (page, *range(2000, len(content) - 500, len(content) // 9)):
        with pytest.raises(RequestError, match="damaged"):
            read(content[:at] + bytes([content[at] ^ 0x55]) + content[at + 1 :])


def test_a_chain_is_read_whole_however_long_the_next_files_headers_are():
    first, second = (as_file(tone(seed, 4), format="OGG") for seed in (0, 1))
    assert len(read(first + second)) >= 8 * 16000
    with pytest.raises(RequestError, match="damaged"):
        read(first[:-100] + second)


def test_a_flac_with_no_stated_length_is_refused_if_it_has_lost_a_frame():
    content = bytearray(as_file(tone(0, 4), format="FLAC"))
    content[22:26] = bytes(4)
    assert len(read(content)) == 4 * 16000
    with av.open(io.BytesIO(content)) as file:
        starts = [packet.pos for packet in file.demux() if packet.size]
    with pytest.raises(RequestError, match="damaged"):
        read(content[: starts[2]] + content[starts[3] :])


def test_a_compressed_wav_is_not_held_to_the_length_that_its_rounded_rate_gives():
    samples = np.stack([tone(0, 3, 48000)] * 2, axis=1)
    soundfile.write(file := io.BytesIO(), samples, 48000, "IMA_ADPCM", format="WAV")
    assert len(read(file.getvalue())) >= 3 * 16000
    with pytest.raises(RequestError, match="not valid"):
        read(file.getvalue()[:-20_000])
