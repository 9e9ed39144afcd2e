"""Reading files as people save them, and writing them whole or not at all."""

import json
import os

import pytest

from opshim._base.errors import InputError
from opshim._base.files import read_json, write_atomic

TEXT = '{\n"name": "Ren\u00e9e"\n}\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_newlines(encoding, newline, tmp_path):
    (tmp_path / "a").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_json(tmp_path / "a", 1000) == {"name": "Ren\u00e9e"}


@pytest.mark.parametrize("indent", [None, 1, 2, 4, "\t"])
@pytest.mark.parametrize("word", ["\u00b1\u00d7\u00f7", "\u53c2\u6570", "\u2501" * 9, "\U0001f600"])
def test_odd_words_do_not_sway_the_encoding(word, indent, tmp_path):
    text = json.dumps({"format": 1, "name": word}, indent=indent, ensure_ascii=False)
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "cp1252"):
        for ending in ("", " "):  # only an even number of bytes can pass for UTF-16
            data = (text + ending).encode(encoding, "replace")
            (tmp_path / "a").write_bytes(data)
            assert read_json(tmp_path / "a", 1000) == json.loads(data.decode(encoding))


@pytest.mark.parametrize("start", ["", "\r\n", "\t", "\n\n\n  ", " " * 20])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-16-le", "utf-16-be", "cp1251", "gbk", "shift_jis", "euc_kr"]
)
def test_a_file_reads_as_in_the_first_release(encoding, start, tmp_path):
    """There, whatever was not Unicode was cp1252."""
    word = "\u00b1\u00d7\u3001\u53c2\u6570\u041f\u0440"
    for ending in ("", " "):
        text = start + json.dumps({word: word}, indent="\t", ensure_ascii=False) + ending
        data = text.encode(encoding, "replace")
        (tmp_path / "a").write_bytes(data)
        expected = data.decode(encoding if "utf" in encoding else "cp1252", "replace")
        assert read_json(tmp_path / "a", 1000) == json.loads(expected)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b'{"a": [1, 2', "cut short at line 1"),
        (b'{"a": 1,}', "not valid JSON: .* at line 1"),
        (b'{"a": 1, "a": 2}', "appears twice"),
        (b"### opshim report", "is not JSON: it begins '### opshim"),
        (b"PK\x03\x04\0\0\0\x08", "not a text file"),
        ("{}".encode("utf-16")[:-1], "not valid UTF-16"),
        (b"[" * 200_000, "nested too deeply|cut short"),
        (b" " * (2**20 + 1), "larger than the limit of 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_files(data, cause, tmp_path):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read_json(tmp_path / "a", 2**20)


def test_a_folder_is_neither_read_nor_replaced(tmp_path):
    with pytest.raises(InputError, match="it is a folder"):
        read_json(tmp_path, 10)
    with pytest.raises(InputError, match="it is a folder"):
        write_atomic(tmp_path, "x")


def test_writing_makes_folders_and_leaves_no_scratch_file(tmp_path):
    path = tmp_path / "new" / "a.json"
    write_atomic(path, "old")
    write_atomic(path, TEXT)
    assert path.read_bytes() == TEXT.encode()
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_keeps_the_old_file(step, error, tmp_path, monkeypatch):
    def fail(*args):
        raise error

    path = tmp_path / "a.json"
    write_atomic(path, "old")
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(InputError if isinstance(error, OSError) else KeyboardInterrupt):
        write_atomic(path, "new")
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege, and there are no modes")
def test_a_link_and_a_mode_are_kept(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    write_atomic(link, "new")
    assert (link.is_symlink(), target.read_bytes(), target.stat().st_mode & 0o777) == (
        True,
        b"new",
        0o600,
    )
