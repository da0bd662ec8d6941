"""Tables in and out of every format, and their journal, with no model."""

import json
import os
import random
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import product

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from playhead import SettingsError
from playhead.server.batch.tables.formats import parquet
from playhead.server.batch.tables.formulas import guarded, unguarded
from playhead.server.batch.tables.prompt import PromptTemplate
from playhead.server.batch.tables.run import TableFiles, TableRun
from playhead.server.batch.tables.task import Task
from tests.support.tables import csv_rows, echo, write_csv

FORMATS = ("csv", "tsv", "jsonl", "json", "parquet", "xlsx")
HEADER = ["id", "text"]
ROWS = [
    ["007", 'a, "b"; {c}\td'],
    ["12345678901234567890123", "two\nlines, café 世界"],
    ["1.10", "NA"],
]
CLEAN = 'id,text\n007,"a, b"\n8,café\n'
RESULT = 'id,text,reply,error\n007,"a, b","<a, b>",\n8,café,<café>,\n'


def save(path, header, rows):
    """Writes a table with the format's own library."""
    records = [dict(zip(header, row, strict=False)) for row in rows]
    match path.suffix:
        case ".csv":
            write_csv(path, [header, *rows])
        case ".tsv":
            quoted = [['"' + cell.replace('"', '""') + '"' for cell in row] for row in rows]
            path.write_text("".join("\t".join(row) + "\n" for row in [header, *quoted]))
        case ".jsonl":
            path.write_text("".join(json.dumps(record) + "\n" for record in records))
        case ".json":
            path.write_text(json.dumps(records, indent=2))
        case ".parquet":
            pq.write_table(pa.Table.from_pylist(records), path)
        case _:
            workbook = openpyxl.Workbook()
            for row in [header, *rows]:
                workbook.active.append(row)
            workbook.save(path)
    return path


def load(path):
    """Reads a table as rows, the first of which is its header."""
    match path.suffix:
        case ".csv" | ".tsv":
            rows = csv_rows(path, "," if path.suffix == ".csv" else "\t")
            return [[cell or None for cell in row] for row in rows]
        case ".xlsx":
            return [[*row] for row in openpyxl.load_workbook(path).active.values]
        case ".parquet":
            records = pq.read_table(path).to_pylist()
        case ".json":
            records = json.loads(path.read_text())
        case _:
            records = [*map(json.loads, path.read_bytes().splitlines())]
    return [[*records[0]], *([*record.values()] for record in records)]


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.csv", tmp_path / "out.csv"


# TSV has the code of CSV, so it is paired only with that.
PAIRS = [*product(["csv", *FORMATS[2:]], repeat=2), ("csv", "tsv"), ("tsv", "csv")]


@pytest.mark.parametrize(("read", "written"), PAIRS)
def test_any_format_becomes_any_other_with_its_cells_as_written(tmp_path, read, written):
    echo(save(tmp_path / f"in.{read}", HEADER, ROWS), output := tmp_path / f"out.{written}")
    expected = [[*row, f"<{row[1]}>", None] for row in ROWS]
    assert load(output) == [[*HEADER, "reply", "error"], *expected]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_with_no_suffix_is_known_by_its_start_and_keeps_its_format(tmp_path, kind):
    echo(save(tmp_path / f"in.{kind}", HEADER, ROWS).rename(tmp_path / "in"), tmp_path / "out")
    assert [row[:2] for row in load((tmp_path / "out").rename(tmp_path / f"o.{kind}"))[1:]] == ROWS


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        "id;text\n007;a, b\n8;café",
        "sep=;\nid;text\n007;a, b\n8;café",
        "id\ttext\n007\ta, b\n8\tcafé",
        'id, text\n007, "a, b"\n8, café\n',
        "Tickets, March;\n;\nid;text\n007;a, b\n;\n\n8;café\n;\n;\n",
        "Text\n" + CLEAN,
        ',,,\n,id,text,\n,007,"a, b",\n,8,café,,,\n',
    ],
)
def test_a_file_as_a_spreadsheet_saves_it_gives_the_clean_ones_result(files, saved):
    source, output = files
    source.write_bytes(saved.encode())
    echo(source, output, "<{TEXT}>")
    assert output.read_bytes().decode() == RESULT


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"id;txet\n1;a, b, c", r"no column 'text', only 'id', 'txet'; did you mean"),
        ("a.csv", b"id,body\n1,a\n2,text\n", "only 'id', 'body'.*if row 3 is the header"),
        ("a.csv", b"id,body\n\n1,a\n\n2,text\n\n3,c\n", "only 'id', 'body'"),
        ("a.csv", b"body\na\ntext\nb\n", "only 'body'"),
        ("a.csv", b"", "it is empty"),
        ("a.csv", b"text,text\na,b", "columns 1 and 2"),
        ("a.csv", b'id,text\n1,a\n2,"b\n3,c\n', "line 3: a cell starts with a quote"),
        ("a.csv", CLEAN.encode("cp1252"), "--encoding cp1252"),
        ("a.jsonl", CLEAN.encode("utf-16"), "--encoding utf-16"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3: not valid JSON"),
        ("a.jsonl", b'{"body": "a"}', "no column 'text', only 'body'"),
        ("a.jsonl", b'{"text": ' + b"[" * 100_000, "line 1: not valid JSON"),
        ("a.json", b'[{"text": "a"}, {"text"', "after record 1: not valid JSON"),
        ("a.json", b'[{"text": "a"}, "b"]', "record 2: a record must be an object"),
        ("a.parquet", b"PAR1 cut", "cannot be read as Parquet"),
        ("a.xlsx", CLEAN.encode(), "cannot be read as an XLSX"),
        ("a.xls", b"", "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SettingsError, match=message):
        echo(tmp_path / name, tmp_path / "out.csv")
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_the_flags_that_messages_name_read_their_files(files):
    source, output = files
    source.write_bytes('id\ttext\n1\t"Café" is shut\n'.encode("utf-16"))
    assert echo(source, output, encoding="utf-16", literal_quotes=True) == ['<"Café" is shut>']


def test_one_column_keeps_its_unquoted_commas(files):
    files[0].write_text('text\na, b; c\n"d\ne"\n')
    assert echo(*files) == ["<a, b; c>", "<d\ne>"]


@pytest.mark.parametrize(
    ("saved", "texts"),
    [
        ("text\nText, please\nb\n", ["Text, please", "b"]),
        ("March\ntext\na\n", ["a"]),
        ("Exported,2026\nBy,Ada\n\nid,text\n1,a\n", ["a"]),
        ("id;title, text, or note;text\n1;a;b, c\n2;d;e\n", ["b, c", "e"]),
        ("id,text\n", []),
    ],
)
def test_no_row_is_taken_for_a_header_or_a_title(files, saved, texts):
    files[0].write_text(saved)
    echo(*files)
    header, *rows = csv_rows(files[1])
    assert [row[header.index("text")] for row in rows] == texts


def test_empty_rows_that_move_others_are_counted(files, capsys):
    files[0].write_text('text\na\n""\n\nb\n\n')
    assert echo(*files) == ["<a>", "<b>"]
    assert "empty rows are left out, 2 before" in capsys.readouterr().err


def test_ragged_and_empty_rows_keep_their_cells_and_cost_the_others_nothing(files):
    source, output = files
    source.write_text("id,text,note\n1,a\n2,b, c,d\n3, ,e\n")
    assert echo(source, output) == ["<a>"]
    header, short, long, empty = csv_rows(output)
    assert (header[3:], short) == (["", "reply", "error"], ["1", "a", "", "", "<a>", ""])
    assert long[:5] == ["2", "b", " c", "d", ""]
    assert "line 3 has 4 cells" in long[5]
    assert empty == ["3", " ", "e", "", "", "the row has nothing in 'text'"]


def test_repeated_blank_and_taken_names_lose_no_column(files, tmp_path):
    source, output = files
    write_csv(source, [["", "n", "n", "Ticket Text", "Reply", "error"], [*"abcdef"]])
    echo(source, output, "<{ticket text}>")
    assert csv_rows(output)[0] == [
        "",
        "n",
        "n",
        "Ticket Text",
        "Reply",
        "error",
        "reply_2",
        "error_2",
    ]
    echo(source, tmp_path / "out.jsonl", "<{ticket_text}>")
    header, row = load(tmp_path / "out.jsonl")
    assert (header[:3], row) == (["", "n", "n_2"], [*"abcdef", "<d>", None])


def test_json_keeps_its_digits_its_nesting_and_its_absent_keys(tmp_path):
    first = '{"n": 1.10, "text": "a", "big": 123456789012345678901234567890, "m": {"k": [null]}'
    first += ', "small": 0.0000001'
    for name, frame in (("in.jsonl", "{}\n{}"), ("in.json", "[{}, {}]")):
        (tmp_path / name).write_text(frame.format(first + "}", '{"text": 0.10, "z": true}'))
        echo(tmp_path / name, output := tmp_path / f"{name}.jsonl")
        assert output.read_text().splitlines() == [
            first + ', "reply": "<a>", "error": null}',
            '{"text": 0.10, "z": true, "reply": "<0.10>", "error": null}',
        ]


def test_parquet_keeps_its_types_and_values(tmp_path):
    table = pa.table(
        {
            "text": pa.array(["a", "b"]).dictionary_encode(),
            "n": pa.array([1, None], pa.int8()),
            "at": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "Europe/Paris")),
            "price": [Decimal("1.10"), None],
            "tags": [[{"k": 1.5}], []],
            "blob": [b"\xff", b"a"],
            "day": [date(2026, 1, 2), None],
            "when": [datetime(2026, 1, 2, tzinfo=UTC), None],
        }
    )
    pq.write_table(table, source := tmp_path / "in.parquet")
    for kind in FORMATS:
        echo(source, tmp_path / f"out.{kind}")
    assert pq.read_table(tmp_path / "out.parquet", columns=table.column_names) == pq.read_table(
        source
    )
    assert load(tmp_path / "out.json")[1][3:7] == [1.1, [{"k": 1.5}], "/w==", "2026-01-02"]


def test_nanoseconds_are_kept_and_times_without_them_are_plain_ones(tmp_path):
    kinds = {"at": pa.timestamp("ns"), "time": pa.time64("ns"), "took": pa.duration("ns")}
    columns = {name: pa.array([10**9, 10**9 + 7, None], kind) for name, kind in kinds.items()}
    table = pa.table({"text": [*"abc"], **columns})
    pq.write_table(table, source := tmp_path / "in.parquet")
    for kind in ("parquet", "xlsx"):
        echo(source, tmp_path / f"out.{kind}")
    assert pq.read_table(tmp_path / "out.parquet", columns=table.column_names) == table
    assert [row[1:4] for row in load(tmp_path / "out.xlsx")[1:3]] == [
        [datetime(1970, 1, 1, 0, 0, 1), time(0, 0, 1), timedelta(seconds=1)],
        ["1970-01-01T00:00:01.000000007", "00:00:01.000000007", "1000000007 ns"],
    ]


def test_a_row_group_is_bounded_by_its_bytes(files, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_BYTES", 1)
    write_csv(files[0], [HEADER, *([i, "a"] for i in range(300))])
    echo(files[0], output := tmp_path / "out.parquet")
    assert pq.read_metadata(output).num_row_groups == 3
    assert pq.read_table(output)["id"].to_pylist() == [*map(str, range(300))]


def test_a_sheet_gets_every_digit_and_no_date_that_it_cannot_show(tmp_path):
    source = save(tmp_path / "in.parquet", ["text", *"xy"], [["a", 0.1 + 0.2, date(1850, 1, 2)]])
    echo(source, output := tmp_path / "out.xlsx")
    assert load(output)[1][1:3] == [0.1 + 0.2, "1850-01-02"]


def test_other_formats_columns_get_a_parquet_type_that_holds_every_cell(tmp_path):
    rows = [["a", 1, 1, 1, 2**63 - 1], ["b", 2, 2.5, 2**70, 0.5]]
    echo(save(tmp_path / "in.jsonl", ["text", *"wxyz"], rows), output := tmp_path / "out.parquet")
    assert [*map(str, pq.read_schema(output).types[1:5])] == ["int64", "double", "string", "string"]
    assert load(output)[2][1:5] == [2, 2.5, str(2**70), "0.5"]


def test_a_workbook_is_read_as_it_shows(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("Data")
    for row in [["March"], [], [None, "id", "Text", "day"], [None, 7, "=1+1", date(2026, 1, 2)]]:
        sheet.append(row)
    sheet.append([None, 21340001, "a", None])
    sheet["B4"].number_format, sheet["B5"].number_format = "000", r"00000\-0000"
    workbook.save(source := tmp_path / "in.xlsx")
    echo(source, tmp_path / "out.json")
    assert load(tmp_path / "out.json")[1] == ["007", "=1+1", "2026-01-02", "<=1+1>", None]
    assert load(tmp_path / "out.json")[2][0] == "02134-0001"
    with pytest.raises(SettingsError, match="no column 'text', only 'Notes'"):
        echo(source, tmp_path / "other.json", sheet="sheet")


def test_formulas_stay_text_numbers_stay_numbers_and_no_guard_is_doubled(files, tmp_path):
    source, output = files
    formulas = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=1", " =1"]
    numbers = ["-5", "0.5", "12", "-1.25", "0", "3"]
    write_csv(source, [["text", "=head"], *zip(formulas, numbers, strict=True)])
    asked = echo(source, output, "{text}")
    header, *rows = csv_rows(output)
    assert header[1] == "'=head"
    assert rows == [[f"'{a}", b, f"'{a}", ""] for a, b in zip(formulas, numbers, strict=True)]
    assert echo(output, tmp_path / "again.csv", "{text}") == asked
    assert [row[:4] for row in csv_rows(tmp_path / "again.csv")] == [header, *rows]

    echo(source, tmp_path / "out.xlsx", "{text}")
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert "f" not in {cell.data_type for row in sheet.rows for cell in row}
    assert [*sheet.values][1:] == [
        (a, float(b), a, None) for a, b in zip(formulas, numbers, strict=True)
    ]


def test_any_text_comes_back_from_csv_through_xlsx(tmp_path):
    parts, seeded = [*"a7=-+'\",;\t\r\n {}_x0\x1bé", "_x001B_", "_x005F_"], random.Random(0)
    texts = parts + ["".join(seeded.choices(parts, k=2 + i % 7)) for i in range(300)]
    source = write_csv(tmp_path / "in.csv", [["text", "any"], *(["t", text] for text in texts)])
    echo(source, tmp_path / "between.xlsx")
    echo(tmp_path / "between.xlsx", tmp_path / "out.csv")
    found = [row[1] for row in csv_rows(tmp_path / "out.csv")[1:]]
    assert found == [*map(guarded, texts)] == [guarded(unguarded(text)) for text in found]


def test_a_huge_cell_is_kept_or_refused_before_any_work(files, tmp_path):
    source, output = files
    write_csv(source, [["text", "log"], ["a", huge := ("x" * 99 + "\n") * 11_000]])
    echo(source, output)
    assert csv_rows(output)[1][1] == huge
    with pytest.raises(SettingsError, match="row 2, column 'log': a cell of a sheet holds"):
        TableRun(TableFiles(str(source), str(tmp_path / "o.xlsx")), Task(PromptTemplate("{text}")))


def test_a_format_whose_library_is_missing_names_the_extra(files, monkeypatch):
    files[0].write_text(CLEAN)
    monkeypatch.delitem(sys.modules, "playhead.server.batch.tables.formats.xlsx", raising=False)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(SettingsError, match=r"pip install '\.\[tables\]'"):
        echo(*files, output_format="xlsx")


@pytest.mark.parametrize(
    ("source", "filled"),
    [
        ("{a} and {b c}{a}", "{b c} and B{b c}"),
        ('{{"k": "{b c}"}} {{a}} {{{b c}}}', '{"k": "B"} {a} {B}'),
        ('as {"k": {"n": 1}} or { "k": {b c}} or {} }', 'as {"k": {"n": 1}} or { "k": B} or {} }'),
    ],
)
def test_braces_in_a_prompt_and_in_cells(source, filled):
    assert PromptTemplate(source).fill({"a": "{b c}", "b c": "B"}) == filled


def test_rows_that_share_a_start_are_asked_together_and_equal_ones_once(files):
    documents = [f"{'boilerplate ' * 20}{n}" for n in range(3)]
    rows = [[document, question] for question in "baba" for document in documents]
    write_csv(files[0], [["document", "question"], *rows])
    asked = echo(*files, "{document}{question}")
    assert [prompt[-1] for prompt in asked] == [*"ababab"]
    assert [prompt[:-1] for prompt in asked[::2]] == [prompt[:-1] for prompt in asked[1::2]]
    assert [row[2] for row in csv_rows(files[1])[1:]] == [*map("".join, rows)]


def test_a_second_run_asks_only_about_new_and_failed_rows(files):
    source, output = files
    write_csv(source, [HEADER, *enumerate("abcb")])
    assert echo(source, output, failing=["<c>"]) == ["<a>", "<b>", "<c>"]
    assert csv_rows(output)[3] == ["2", "c", "", "failed"]
    write_csv(source, [["TEXT", "id"], *zip("dcbba", "vwxyz", strict=True)])
    assert echo(source, output) == ["<c>", "<d>"]
    assert [row[2:] for row in csv_rows(output)[1:]] == [[f"<{text}>", ""] for text in "dcbba"]
    output.unlink()
    assert echo(source, output) == []


def test_an_output_is_replaced_only_if_this_run_can_make_it_again(files, tmp_path):
    source, output = files
    source.write_text(CLEAN)
    echo(source, output)
    (link := tmp_path / "link.csv").symlink_to(source)
    other = write_csv(tmp_path / "other.csv", [HEADER, ["1", "z"]])
    for message, paths, options in [
        ("it is the input", (source, link), {"overwrite": True}),
        ("the input or the output", files, {"journal": str(source)}),
        ("not a database", files, {"journal": str(other)}),
        ("no journal says", (source, other), {}),
        ("another prompt", files, {"identity": "other"}),
        ("another input", (other, output), {}),
    ]:
        before = {path: path.read_bytes() for path in tmp_path.glob("*.csv")}
        with pytest.raises(SettingsError, match=message):
            echo(*paths, **options)
        assert {path: path.read_bytes() for path in before} == before
    output.write_text(RESULT.replace("<café>", "corrected"))
    output.chmod(0o640)
    with pytest.raises(SettingsError, match="did not write it"):
        echo(*files)
    assert len(echo(*files, identity="other", overwrite=True)) == 2
    assert (output.read_text(), output.stat().st_mode & 0o777) == (RESULT, 0o640)


def test_a_second_run_on_one_output_is_refused(files):
    files[0].write_text(CLEAN)
    for _ in ("a new journal", "one that has answers"):
        first = TableRun(TableFiles(*map(str, files)), Task(PromptTemplate("{text}")))
        with first, pytest.raises(SettingsError, match="another run is writing"):
            echo(*files)
        echo(*files)


def test_a_full_disk_keeps_the_answers_and_leaves_no_copy(files, tmp_path, monkeypatch):
    def full(descriptor):
        assert os.fstat(descriptor).st_mode & 0o077 == 0
        raise OSError(28, "No space left on device")

    files[0].write_text(CLEAN)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(SettingsError, match="No space left"):
            echo(*files)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.csv.journal"]
    assert (echo(*files), files[1].read_text()) == ([], RESULT)


def test_a_damaged_journal_is_refused_and_the_output_kept(files, tmp_path):
    files[0].write_text(CLEAN)
    echo(*files)
    os.truncate(tmp_path / "out.csv.journal", 5000)
    with pytest.raises(SettingsError, match="it is damaged; delete it"):
        echo(*files, overwrite=True)
    assert files[1].read_text() == RESULT


def test_a_later_releases_journal_is_refused(files, tmp_path):
    files[0].write_text(CLEAN)
    echo(*files)
    with closing(sqlite3.connect(tmp_path / "out.csv.journal")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(SettingsError, match="version 2"):
        echo(*files)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(tmp_path, request):
    def peak(rows):
        source = tmp_path / f"{rows}.csv"
        write_csv(source, [HEADER, *([i, f"{i} {'word ' * 100}"] for i in range(rows))])
        command = [
            sys.executable,
            "-m",
            "tests.support.tables",
            source,
            source.with_suffix(".json"),
        ]
        done = subprocess.run(command, capture_output=True, check=True, cwd=request.config.rootpath)
        return int(done.stderr.split()[-1]) << 10

    # The larger table has 10 MB more text. The smaller one already fills SQLite's caches.
    assert peak(30_000) - peak(10_000) < 3 << 20
