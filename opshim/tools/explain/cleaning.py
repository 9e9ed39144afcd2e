"""Turns a log of any encoding, as people paste it, into a stream of plain ASCII.

In the result every quotation mark is `'` and every other non-ASCII byte is `~`. Colour codes,
entities, emphasis, escapes and the prefixes of lines are gone. Backend messages are ASCII, so no
code page needs to be guessed.
"""

import codecs
import html
import re
from collections.abc import Iterator
from typing import BinaryIO

from opshim._base.errors import InputError
from opshim._base.files import decode, too_large

SIZE_LIMIT = 2**30
CHUNK = 2**20
#: Begins a line whose logger called it a warning. It is noise to every search for words.
WARNED = b"\n~ ~ "

# Each pattern starts with a literal, which lets `re` skip through a large log quickly.
_COLOUR = re.compile(rb"\[(?:(?<=[\x1b?\x80-\xff]\[)[\d;?]*[A-Za-z]|\d[\d;]*m(?!s\b|in))")
_ESCAPED_ESCAPE = re.compile(rb"\\(?:x1b|u001b|033|e)(?=\[)", re.IGNORECASE)
_ESCAPE = re.compile(rb"\\u[0-9a-fA-F]{4}")
_ENTITY = re.compile(rb"&(?:amp;)*(?:#\d{1,6}|#[xX][0-9a-fA-F]{1,5}|[a-z]{2,6});")
_TAG = re.compile(rb"</?(?:b|i|em|strong|code|span|pre|p|br|wbr|li)(?: [^<>\n]{0,200})?/?>")
_LEVEL = rb"(?:INFO|WARN(?:ING)?|ERROR|DEBUG|CRITICAL|FATAL)\b"
_PREFIX = re.compile(
    rb"""\n[ ~]*(?:(?:
        >+ | E(?=[ ]) | \|                              # quoting, pytest, a box
        | \[[^\]\n]{1,60}(?<!,[ ]Meta)\]:?(?![.,])      # [rank0]:
        | \([^)\n]{0,60}pid=[^)\n]{1,40}\)              # Ray's workers
        | [\w.-]{1,40}[ ]+\|                            # docker compose
        | (?:\d+[-/]\d+[-/]\d+[T ]|[IWE]\d{4}[ ])?\d\d:\d\d:\d\d[\d.,:+Z]*
          (?:[^\n']{0,50}?%b\]?)?
        | %b(?::[\w.]+:(?!:))?
    )[ :-]*){1,6}"""
    % (_LEVEL, _LEVEL),
    re.VERBOSE,
)
_QUOTES = b'`"\x18\x19\x1c\x1d'  # with what remains of the curly ones in UTF-16 without a mark
_PLAIN = bytes.maketrans(_QUOTES + b"\t\r" + bytes(range(128, 256)), b"'" * 6 + b" \n" + b"~" * 128)
# ASCII that was appended to a UTF-16 file decodes to a run of these.
_MISREAD = re.compile("[\u0900-\u7e7e]{24,}")
# In Shift JIS the second byte of a curly quote is a letter.
_SHIFT_JIS_QUOTES = re.compile(rb"\x81[eg]([\w:.]+)\x81[fh]")
_SAVED = re.compile(rb'\W{1,20}"format": ?\d+,\s*"(?:backend|name|reports)"')
_NOT_TEXT = {
    b"\x1f\x8b": "compressed",
    b"PK\x03\x04": "a zip archive",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"%PDF-": "a PDF",
}


def cleaned(file: BinaryIO, name: str) -> Iterator[bytes]:
    """The log in pieces of about `CHUNK` bytes. Each begins with its line's newline, if any."""
    rest = b"\n"
    for chunk in _narrowed(file, name):
        data = rest + chunk
        # Cut before a line, or in an endless line before a word, so as to split no escape.
        cut = data.rfind(b"\n", -4096)
        cut = cut if cut > 0 else data.rfind(b" ", -4096)
        cut = cut - (data[cut - 1] == ord("\r")) if cut > 0 else len(data)
        rest = data[cut:]
        yield _clean(data[:cut])
    yield _clean(rest)


def _narrowed(file: BinaryIO, name: str) -> Iterator[bytes]:
    """The file's bytes, with UTF-16 and UTF-32 brought down to one byte for each ASCII letter."""
    chunk = file.read(CHUNK)
    for magic, what in _NOT_TEXT.items():
        if chunk.startswith(magic):
            raise InputError(f"{name} is {what}: explain reads plain text")
    if _SAVED.match(chunk[:200].replace(b"\0", b"")):
        raise InputError(f"{name} is a report or a profile, not a log: see `opshim report --help`")
    # Only a byte-order mark shows these. Without one, dropping the zeros brings out the ASCII.
    reading = decode(chunk[:512], ("utf_16", "utf_32"))
    encoding = reading.encoding if reading else "utf_8"
    decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
    total = 0
    while chunk:
        total += len(chunk)
        if total > SIZE_LIMIT:
            raise too_large(name, SIZE_LIMIT)
        if encoding != "utf_8":
            text = decoder.decode(chunk)
            if not text.isascii():
                text = _MISREAD.sub(lambda run: _reread(run[0], encoding), text)
            chunk = text.encode()
        # PowerShell's `>>` appends UTF-16 to a file of any encoding.
        yield chunk.replace(b"\0", b"")
        chunk = file.read(CHUNK)


def _reread(run: str, encoding: str) -> str:
    data = run.encode(encoding).removeprefix(codecs.BOM)
    return data.decode() if data.isascii() else run


def _clean(data: bytes) -> bytes:
    if b"\\" in data:
        data = _ESCAPE.sub(b"'", _ESCAPED_ESCAPE.sub(b"\x1b", data))
        data = data.replace(b"\\r\\n", b"\n").replace(b"\\n", b"\n").replace(b"\\t", b" \\t")
    for entity in list(dict.fromkeys(_ENTITY.findall(data)))[:200]:
        text = entity.decode().replace("amp;", "") if entity != b"&amp;" else "&"
        data = data.replace(entity, html.unescape(text).encode())
    data = _SHIFT_JIS_QUOTES.sub(rb"'\1'", data)
    data = _TAG.sub(b"", _COLOUR.sub(b"", data)).replace(b"\r\n", b"\n")
    return _PREFIX.sub(_line_start, data.translate(_PLAIN, b"\\*\x1b"))


def _line_start(prefix: re.Match[bytes]) -> bytes:
    return WARNED if b"WARN" in prefix[0] else b"\n"
