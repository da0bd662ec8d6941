"""Text from files, servers and users cannot drive the terminal."""

import logging
import sys
import unicodedata

import pytest

from playhead.cli.main import main
from playhead.progress import log_handler, print_summary, printable, progress_bar

HOSTILE = "a\x1b[2J\x9b\u202e\r\nReady [/b]"
ESCAPED = r"a\x1b[2J\x9b\u202e\r\nReady [/b]"


def test_every_control_is_escaped_and_every_script_is_kept():
    overrides = ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")
    shown = set(printable("".join(map(chr, range(0x10000))))) - {"\t"}
    assert not {unicodedata.category(each) for each in shown} & {"Cc", "Cs", "Zl", "Zp"}
    assert not {unicodedata.bidirectional(each) for each in shown} & {*overrides}
    ordinary = "Liège 入 שלום می\u200cروم 👩\u200d🔧 C:\\new\t"
    assert printable(ordinary) == ordinary
    assert printable("a\n\x07", keep_lines=True) == "a\n\\x07"


def test_errors_and_notices_are_escaped(capsys):
    assert main(["plan", "/" + HOSTILE, "--load-format", HOSTILE]) == 1
    assert ESCAPED in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["plan", "model", HOSTILE])
    assert ESCAPED in capsys.readouterr().err


def test_summaries_bars_and_logs_are_escaped(capsys):
    print_summary({"Model": HOSTILE})
    with progress_bar(HOSTILE, 1):
        pass
    handler = log_handler("%(message)s")
    handler.handle(logging.makeLogRecord({"msg": "%s", "args": (HOSTILE,)}))
    assert [ESCAPED in line for line in capsys.readouterr().err.splitlines()] == [True] * 3
    try:
        raise ValueError(HOSTILE)
    except ValueError:
        handler.handle(logging.makeLogRecord({"msg": "failed", "exc_info": sys.exc_info()}))
    written = capsys.readouterr().err
    assert written.startswith("failed\nTraceback")
    assert "\x1b" not in written
