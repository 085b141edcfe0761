import pytest

from sglang_repro.harness.data import files

COLUMNS = ["question", "A", "answer"]
CLEAN = 'Café?,None,A\n"Two\nlines, ""quoted""",007,B\n'
ROWS = [["Café?", "None", "A"], ['Two\nlines, "quoted"', "007", "B"]]


def read(tmp_path, content):
    (tmp_path / "f.csv").write_bytes(content)
    return [list(row.fields.values()) for row in files.read_csv_rows(tmp_path / "f.csv", COLUMNS)]


def read_json(tmp_path, text):
    (tmp_path / "f").write_text(text)
    return [row.fields for row in files.read_json_rows(tmp_path / "f")]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        f"\n{CLEAN}\n,,\n".encode(),
        f"My quiz\n\nQuestion,A,Answer\n{CLEAN}".encode(),
        'sep=;\nCafé?;None;A\n"Two\nlines, ""quoted""";007;B'.encode(),
        'Café?\tNone\tA\t\n"Two\nlines, ""quoted"""\t007\tB\t\n'.encode(),
        ',answer,question,A\n0,A,Café?,None\n1,B,"Two\nlines, ""quoted""",007\n'.encode(),
    ],
)
def test_csv_as_people_save_it(tmp_path, content):
    assert read(tmp_path, content) == ROWS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"{CLEAN}a,b\n".encode(), "line 4: expected 3 columns"),
        (f"{CLEAN}a,b,c,d\n".encode(), "line 4: expected 3 columns"),
        (f'{CLEAN}"open,b,c\n'.encode(), "line 4: not valid CSV"),
        (CLEAN.encode() + b"\xff,b,c", "line 4: this is not UTF-8"),
        (CLEAN.encode("cp1252"), "line 1: this is not UTF-8"),
        (b"PK\x03\x04\x00\x00", "not a text file"),
    ],
)
def test_a_broken_csv_names_its_line(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, content)


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 10)
    with pytest.raises(ValueError, match="limit"):
        read(tmp_path, CLEAN.encode())


@pytest.mark.parametrize(
    "text",
    [
        '{"a": "x\u2028y"}\n{"a": 2}',
        '\n{"a":\n "x\u2028y"}\n\n\ufeff{"a": 2}\n',
        '[{"a": "x\u2028y"},\n{"a": 2}]',
    ],
)
def test_json_lines_as_people_save_them(tmp_path, text):
    assert read_json(tmp_path, text) == [{"a": "x\u2028y"}, {"a": 2}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{}\n\n{"a": \n', "line 3: not valid"), ("{}\n7", "line 2: expected"), ("[" * 10**5, "too deeply")],
    ids=["cut", "number", "deep"],
)
def test_broken_json_names_its_line(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        read_json(tmp_path, text)
