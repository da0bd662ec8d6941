"""Image files as people have them, and URLs on a loopback host of the test's own."""

import base64
import struct
import threading
import time
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import numpy as np
import PIL.Image
import PIL.ImageFile
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, ImageOps

from playhead import RequestError
from playhead.frontend.media import fetching
from playhead.frontend.media.fetching import Fetcher
from playhead.frontend.media.image_files import decode, measure, read_file
from tests.support.vision import as_file, part, picture

PICTURE = picture(0)
PIXELS = np.asarray(PICTURE)
PNG = as_file(PICTURE)
MOST = 1 << 26


def seen(file):
    decoded = decode(file)
    assert (decoded.mode, decoded.size) == ("RGB", measure(file, MOST))
    return np.asarray(decoded).astype(int)


def read(url, *domains):
    return read_file(part(url), Fetcher(domains), MOST)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright(format, orientation):
    exif = PIL.Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    tagged = PICTURE.copy()
    tagged.info["exif"] = exif.tobytes()
    expected = np.asarray(ImageOps.exif_transpose(tagged))
    file = as_file(PICTURE, format, exif=exif, **({} if format == "TIFF" else {"quality": 100}))
    assert np.abs(seen(file) - expected).mean() < 14  # Lossy formats blur its noise.


def test_a_damaged_exif_block_is_passed_over():
    assert seen(as_file(PICTURE, exif=b"Exif\0\0nonsense")).tolist() == PIXELS.tolist()


@pytest.mark.parametrize(("format", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("WEBP", "RGBA")])
def test_what_is_transparent_is_white(format, mode):
    black = PIL.Image.fromarray(np.uint8([[[0, 0, 0, alpha] for alpha in (0, 128, 255)]]))
    found = seen(as_file(black.convert(mode), format, lossless=True))
    assert found[0].tolist() == [[255] * 3, [127] * 3, [0] * 3]


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_a_palette_gives_its_colours_and_its_transparent_entry(format):
    indexed = PIL.Image.frombytes("P", (3, 1), bytes([0, 1, 2]))
    indexed.putpalette([200, 10, 20, 0, 0, 0, 30, 40, 250])
    expected = [[200, 10, 20], [255, 255, 255], [30, 40, 250]]
    assert seen(as_file(indexed, format, transparency=1))[0].tolist() == expected


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_inks_give_their_colours(format):
    red = PIL.Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    assert np.abs(seen(as_file(red, format, icc_profile=b"damaged")) - [255, 0, 0]).max() < 3


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_16_bit_greys_are_scaled_and_not_clipped(format):
    deep = PIL.Image.fromarray(np.uint16([[0, 257 * 64, 257 * 200, 65535]]))
    assert seen(as_file(deep, format))[0, :, 1].tolist() == [0, 64, 200, 255]


@pytest.mark.parametrize("format", ["WEBP", "PNG"])
def test_an_animation_gives_its_first_frame(format):
    file = as_file(PICTURE, format, save_all=True, append_images=[picture(1)], lossless=True)
    assert seen(file).tolist() == PIXELS.tolist()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 12_000, 2_000_000])
def test_too_many_pixels_are_refused_from_the_header(side, monkeypatch):
    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    header = b"IHDR" + struct.pack(">II", side, side) + PNG[24:29]
    forged = PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]
    with pytest.raises(RequestError, match="--max-image-pixels"):
        measure(forged, MOST)
    assert measure(PNG, MOST) == PICTURE.size


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_damaged_file_is_read_or_refused_and_a_cut_one_is_refused(format):
    file = as_file(PICTURE, format)
    with pytest.raises(RequestError):
        seen(file[: len(file) // 2])

    @settings(max_examples=25)
    @given(st.integers(0, 200), st.binary(min_size=1, max_size=4))
    def check(place, damage):
        damaged = file[:place] + damage + file[place + len(damage) :]
        with suppress(RequestError):
            assert measure(damaged, 1 << 16) == decode(damaged).size

    check()


def test_a_jpeg_that_repeats_its_scans_is_refused():
    file = as_file(PICTURE, "JPEG", progressive=True)
    assert seen(file).shape == PIXELS.shape
    with pytest.raises(RequestError, match="more than 1,000 scans"):
        measure(file[:-2] + file[file.rindex(b"\xff\xda") : -2] * 1000 + file[-2:], MOST)


def test_base64_is_read_as_encoders_write_it():
    plain = base64.b64encode(PNG).decode()
    wrapped = base64.encodebytes(PNG).decode().replace("\n", "\r\n")
    for data in (plain.rstrip("="), wrapped, base64.urlsafe_b64encode(PNG).decode(), quote(plain)):
        assert read(f" DATA:image/jpeg;BASE64,{data}") == PNG


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("data:image/png,plain", "must be in base64"),
        ("data:image/png;base64,!!", "not valid base64"),
        ("data:image/png;base64," + "A" * 4000, "is larger than"),
        ("file:///tmp/a.png", "must be a data: URL"),
        ("a.png", "must be a data: URL"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_url_says_why(url, message, monkeypatch):
    monkeypatch.setattr("playhead.frontend.media.image_files.MAX_IMAGE_BYTES", 2000)
    with pytest.raises(RequestError, match=message):
        read(url)


class Host(BaseHTTPRequestHandler):
    """Answers by its path, and keeps the paths that it was asked for."""

    def do_GET(self):
        self.server.asked.append(self.path)
        route, _, query = self.path.partition("?")
        with suppress(ConnectionError):
            if route == "/drip":
                self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
                for _ in range(6000):
                    self.wfile.write(b"a")
                    time.sleep(0.01)
                return
            self.send_response({"/to": 302, "/loop": 307, "/missing": 404}.get(route, 200))
            self.send_header("Location", query or "/loop")
            if route == "/vast":
                self.send_header("Content-Length", str(1 << 40))
            self.end_headers()
            self.wfile.write(PNG * (9 if route == "/long" else 1))

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def listening():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def host(listening):
    listening.asked = []
    return listening


def test_nothing_is_fetched_unless_its_host_is_named(host):
    port = host.server_port
    for domains in ([], ["localhost"], ["27.0.0.1"], [f"127.0.0.1:{port + 1}"]):
        with pytest.raises(RequestError, match="--allowed-media-domains does not list"):
            read(f"{host.url}/a.png", *domains)
    for url in (f"localhost@127.0.0.1:{port}/", f"127.0.0.1:{port}#@localhost/"):
        with pytest.raises(RequestError, match="does not list"):
            read(f"http://{url}", "localhost")
    assert not host.asked
    assert read(f"{host.url}/é a.png?v=1", "127.0.0.1") == PNG
    assert read(f"HTTP://LocalHost:{port}", f"localHOST:{port}") == PNG
    assert host.asked == ["/%C3%A9%20a.png?v=1", "/"]


def test_a_redirect_is_followed_only_to_a_named_host(host):
    assert read(f"{host.url}/to?/a.png", "127.0.0.1") == PNG
    with pytest.raises(RequestError, match="is redirected to the host 'localhost'"):
        read(f"{host.url}/to?http://localhost:{host.server_port}/b.png", "127.0.0.1")
    assert "/b.png" not in host.asked


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/loop", "redirected more than 3 times"),
        ("/to?file:///tmp/a.png", "an http or https one"),
        ("/missing", "answers 404"),
        ("/vast", "too large"),
        ("/long", "too large"),
        ("/drip", "takes more than"),
    ],
)
def test_a_host_cannot_cost_more_than_the_limits(host, path, message, monkeypatch):
    monkeypatch.setattr(fetching, "MAX_BYTES", 8 * len(PNG))
    if path == "/drip":
        monkeypatch.setattr(fetching, "MAX_SECONDS", 0.2)
    with pytest.raises(RequestError, match=message):
        read(host.url + path, "127.0.0.1")
