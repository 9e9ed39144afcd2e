"""Finds backend messages in a cleaned log, in one pass and constant memory. Imports no torch."""

import re
from bisect import bisect
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from opshim.tools.explain.cleaning import WARNED
from opshim.tools.explain.messages import FORMS, SYMPTOMS, TRACES, WORDS, Form, Symptom
from opshim.tools.explain.phrases import NOISE, Sieve

MOST_SIGHTINGS = 2000  # of each kind
_MOST_ENDINGS = 20
_REACH = 2048  # how far a message's parts may lie from its telling words
_BEFORE = 320  # the room for a head and a name

_NAMESPACES = (b"aten", b"torchvision", b"torchaudio", b"c10d", b"quantized", b"prims", b"xformers")
# Repeats are bounded throughout, so that no odd line can make the search quadratic.
_BREAK = rb"[ ~]{0,200}\n[ ~]{0,200}"
# A name, and the words that start the next lines, which may be the rest of it.
_PIECES = rb"[\w.:]{1,120}(?:%b[\w.:]{1,120}){0,4}" % _BREAK
_NAME_AFTER = re.compile(rb"[ \n~']*(%b)[ ~']*(,?)" % _PIECES)
_NAME_BEFORE = re.compile(rb"(?<![\w.:])[\w.:]+(?=[ \n~']*$)")
_MENTION = re.compile(
    rb"::(?:%b)(?!aten::)(?:%b)?(%b)"
    % (b"|".join(rb"(?<=%b::)" % name for name in _NAMESPACES), _BREAK, _PIECES)
)
# After a name, these show a profiler's row or trace, a schema or a TorchScript graph.
_NOT_A_COMPLAINT = re.compile(rb"\(|[ |]+[\d.]+ ?(?:%|[mun]?s\b)|', ?'(?:pid|ph|ts|cat)'")
_NAME = re.compile(rb"(?:\w+::)*[A-Za-z_][\w.]*")
# In `operator 'aten::a' and 'aten::b'` without its spaces, all but the last name.
_WORDS_BEFORE = re.compile(rb".*[^:_](?=_*aten::)")
_LISTED = re.compile(
    rb"\n[ ~']{0,40}(?:(?:[-+]|\d{1,3}[.)])[ ~']{0,8})?"
    rb"((?:[A-Za-z_][\w.]{1,80}[ ~']{0,40}(?:,[ ~']{0,8}|(?=\n))){1,50})(?=\n)"
)
_WORD = re.compile(rb"[\w.]+")
_KEY = re.compile(rb"(?:the)?(\w{1,40}?)(?:backend|device|$)", re.IGNORECASE)
_KEYS = re.compile(rb"thesebackends:\[?([\w,]+)")
_BACKEND_WORD = re.compile(
    rf"(?<![a-z0-9_])({'|'.join(map(re.escape, WORDS))}|privateuse1)(?![a-z0-9_])".encode()
)
_SIEVE = Sieve([*(p.squeezed for p in (*FORMS, *(s for s in SYMPTOMS if not s.vague))), *TRACES])
_MESSAGE = 400  # how long one message is taken to be
_EXCEPTION = re.compile(rb"(?<=\w)(?:error|exception):|\nexception:")
_FAILURE = re.compile(_EXCEPTION.pattern + rb"|failed assertion|torchvulkan \[")
_CAUGHT = re.compile(rb"warn(?:ing)?\b|caught exc|ignored|ignoring|" + re.escape(WARNED))
_RAISED = re.compile(rb"\n[ ~']{0,12}(?:\w{1,40}\.){0,5}(\w{1,40}Error): ")


@dataclass(frozen=True)
class Sighting:
    """An op's name in some message."""

    kind: str
    pieces: tuple[str, ...]  # the name, then what may be its continuation on later lines
    key: str = ""  # the backend or dispatch key, in lower case
    first_key: str = ""  # for the key CPU: the backend whose fallback ran


@dataclass
class Tally:
    position: int
    count: int = 0
    last: int = 0  # the position of the last one
    #: Whether every one was a warning, or an exception that the program caught.
    warned: bool = True


@dataclass
class Scan:
    sightings: dict[Sighting, Tally] = field(default_factory=dict)
    symptoms: dict[Symptom, Tally] = field(default_factory=dict)
    backends: list[str] = field(default_factory=list)  # those that left a trace in the log
    overflowed: bool = False
    length: int = 0
    #: The type and the position of the last exception that the log shows, known or not.
    raised: tuple[str, int] | None = None


def scan(chunks: Iterable[bytes]) -> Scan:
    scanner = _Scanner()
    text, start, offset = b"", 0, 0
    for chunk in chunks:
        text += chunk
        if len(text) > start + 2 * _REACH:
            stop = len(text) - _REACH
            scanner.read(text, start, stop, offset)
            text, start, offset = text[stop - _REACH :], _REACH, offset + stop - _REACH
    scanner.read(text + b"\n", start, len(text), offset)
    scanner.result.length = offset + len(text)
    return scanner.result


class _Scanner:
    """Reads overlapping windows, and counts only what begins between `start` and `stop`."""

    def __init__(self) -> None:
        self.result = Scan()
        self._tallies: dict[tuple[str, bytes, bytes, bytes], Tally] = {}
        self._mentioned: set[bytes] = set()
        self._kinds: Counter[str] = Counter()
        self._endings: Counter[str] = Counter()

    def read(self, text: bytes, start: int, stop: int, offset: int) -> None:
        self._text, self._lower = text, text.lower()
        self._start, self._stop, self._offset = start, stop, offset
        self._claimed: set[int] = set()  # where a name's `::` stands in a message already read
        self._explained: list[int] = []  # where each message that has been read stands
        known = len(self._tallies)
        # A plain search of the squeezed text is far quicker than a pattern that allows wrapping.
        squeezed = self._lower.translate(None, NOISE)
        present = _SIEVE.found_in(squeezed)
        for form in FORMS:
            if form.squeezed in present:
                read = self._name_before if form.head else self._names_after
                for match in form.pattern.finditer(self._lower):
                    read(form, *match.span())
        self._mentions()
        if offset == 0 or len(self._tallies) > known:
            self._lists()
        fails = any(word in self._lower for word in (b"error", b"exception", b"assertion"))
        for symptom in SYMPTOMS:
            if (
                (fails and symptom.squeezed in squeezed)
                if symptom.vague
                else symptom.squeezed in present
            ):
                self._symptom(symptom)
        if fails:
            for match in _RAISED.finditer(text, start):
                if match.start() < stop and not self._is_warning(match.end()):
                    self.result.raised = match[1].decode(), offset + match.start()
        for trace, backend in TRACES.items():
            if backend not in self.result.backends and trace in present:
                self.result.backends.append(backend)

    def _add(self, at: int, kind: str, name: bytes, key: bytes = b"", first: bytes = b"") -> None:
        if not self._start <= at < self._stop:
            return
        tally = self._tallies.get((kind, name, key, first))
        if tally is None:
            pieces = tuple(name.replace(b"~", b" ").decode().split())
            if len(pieces) > 1 and self._endings[pieces[0]] >= _MOST_ENDINGS:
                # The same name before ever different lines: they are not the rest of it.
                self._add(at, kind, pieces[0].encode(), key, first)
                return
            if self._kinds[kind] >= MOST_SIGHTINGS:
                self.result.overflowed |= kind != "listed"
                return
            self._kinds[kind] += 1
            self._endings[pieces[0]] += 1
            sighting = Sighting(kind, pieces, key.decode().lower(), first.decode())
            tally = self.result.sightings.setdefault(sighting, Tally(self._offset + at))
            self._tallies[kind, name, key, first] = tally
        self._count(tally, at)
        if kind != "listed":
            self._explained.append(at)

    def _count(self, tally: Tally, at: int) -> None:
        tally.count += 1
        tally.last = max(tally.last, self._offset + at)
        tally.warned = tally.warned and self._is_warning(at)

    def _line_start(self, at: int) -> int:
        left = max(at - _MESSAGE, 0)
        return max(self._lower.rfind(b"\n", left, at), left)

    def _is_warning(self, at: int) -> bool:
        left = self._line_start(at)
        if not _CAUGHT.search(self._lower, left, at):
            return False
        # In a log that was pasted as one line, an exception far behind a warning is its own.
        *_, last = [left, *(m.start() - 80 for m in _EXCEPTION.finditer(self._lower, left, at))]
        return bool(_CAUGHT.search(self._lower, max(last, left), at))

    def _is_unexplained_error(self, start: int, end: int) -> bool:
        """Whether these words are in the line of an error, of which no other part has been read."""
        line = self._lower[self._line_start(start) : end + _MESSAGE]
        if not _FAILURE.search(b"\n" + line[1:].partition(b"\n")[0]):
            return False
        place = bisect(self._explained, start)
        for other in self._explained[max(place - 1, 0) : place + 1]:
            low, high = sorted((other, start))
            if high - low < _MESSAGE and not _EXCEPTION.search(self._lower, low, high):
                return False
        return True

    def _squeezed_after(self, end: int, length: int) -> bytes:
        return self._lower[end : end + length].translate(None, NOISE)

    def _name_before(self, form: Form, start: int, end: int) -> None:
        left = max(start - _BEFORE, 0)
        before = self._text[left:start].translate(None, NOISE)
        head = form.head.replace(" ", "").encode()
        found = before.lower().rfind(head)
        name = before[found + len(head) :].lstrip(b":") if found >= 0 else b""
        if words := _WORDS_BEFORE.match(name):
            name = name[words.end() :]
        if len(name) > 120 or not _NAME.fullmatch(name):
            # The head was cut off or reworded. Only a namespace then shows that a word is an op.
            last = _NAME_BEFORE.search(self._text, left, start)
            if form.kind == "derivative" or last is None or b"::" not in last[0]:
                return
            name = last[0]
        if b"::" in name:
            self._claimed.add(self._text.rfind(b"::", left, start))
        key, first = form.key.encode(), b""
        if not key and form.kind in ("dispatcher", "fallback", "unimplemented"):
            named = _KEY.match(self._squeezed_after(end, 100))
            key = named[1] if named else b""
        if key == b"cpu" and (listed := _KEYS.search(self._squeezed_after(end, 1200))):
            keys = listed[1].split(b",")
            # A CUDA build lists its own kernel ahead of an out-of-tree backend's fallback.
            first = b"privateuse1" if b"privateuse1" in keys else keys[0]
        self._add(start, form.kind, name, key, first)

    def _names_after(self, form: Form, start: int, end: int) -> None:
        while match := _NAME_AFTER.match(self._text, end):
            name, end = match[1], match.end()
            colons = self._text.find(b"::", match.start(), end)
            colons += 6 * self._lower.startswith(b"::aten::", colons)
            if colons in self._claimed or (colons < 0 and not form.key):
                return
            if self._text.count(b"::", match.start(), end) < 2 or b"\n" not in name:
                self._claimed.add(colons)
            if colons >= 0 or match.start() - start < 80 + len(form.words):
                self._add(match.start(), form.kind, name, form.key.encode())
            if not match[2]:
                return

    def _mentions(self) -> None:
        """Names outside any message known here: it was translated, cut short, or is a list."""
        position = self._start
        while (match := _MENTION.search(self._lower, position)) and match.start() < self._stop:
            at = match.start()
            position = match.start(1)  # the next line may be a name of its own
            if at in self._claimed:
                continue
            name = self._text[match.start(1) : match.end()]
            first_end = match.start(1) + len(name.split(None, 1)[0])
            if name in self._mentioned or _NOT_A_COMPLAINT.match(self._lower, first_end):
                continue
            if len(self._mentioned) > 20 * MOST_SIGHTINGS:
                self._mentioned.clear()
            self._mentioned.add(name)
            namespace = next(n for n in _NAMESPACES if self._lower.endswith(n, 0, at))
            line = max(self._lower.rfind(b"\n", max(at - 200, 0), at), at - 200, 0)
            word = _BACKEND_WORD.search(self._lower, first_end, first_end + 160)
            word = word if word and b"::" not in self._lower[first_end : word.start()] else None
            word = word or _BACKEND_WORD.search(self._lower, line, at)
            self._add(at, "named", namespace + b"::" + name, word[1] if word else b"")

    def _lists(self) -> None:
        """Lines of bare words. Most are no ops, which is for the catalogue to say."""
        for line in _LISTED.finditer(self._text):
            for name in _WORD.finditer(self._text, *line.span(1)):
                self._add(name.start(), "listed", name[0])

    def _symptom(self, symptom: Symptom) -> None:
        if symptom.vague:
            self._explained.sort()
        places = []
        for match in symptom.pattern.finditer(self._lower):
            after = self._squeezed_after(match.end(), 120) if symptom.then else b""
            if symptom.then and not re.match(symptom.then.encode(), after):
                continue
            if not symptom.vague or self._is_unexplained_error(*match.span()):
                places.append(match.start())
        self._explained += places
        for at in places:
            if self._start <= at < self._stop:
                self._count(self.result.symptoms.setdefault(symptom, Tally(self._offset + at)), at)
