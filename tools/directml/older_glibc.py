"""Makes libraries from Debian sid load on Debian 12: `older_glibc.py LIBRARY...`, in place.

vkd3d asks for sid's glibc only for new editions of old functions (sqrtf, strtol, strtoul, sscanf).
This points it at the editions that Debian 12 has. `ldd -r` then shows what is still missing.
"""

import re
import struct
import sys
from pathlib import Path

DYNSYM, VERNEED = 11, 0x6FFFFFFE
C23_PREFIX = "__isoc23_"
NEWEST_MINOR = 36


def retarget(elf: bytearray) -> None:
    def read(layout: str, at: int) -> tuple[int, ...]:
        return struct.unpack_from("<" + layout, elf, at)

    sections = [read("IIQQQQI", read("Q", 0x28)[0] + 64 * i) for i in range(read("H", 0x3C)[0])]
    symbols, needs = (next(s for s in sections if s[1] == kind) for kind in (DYNSYM, VERNEED))

    def name(at: int) -> str:
        start = sections[symbols[6]][4] + read("I", at)[0]
        return elf[start : elf.index(0, start)].decode()

    for at in range(symbols[4], symbols[4] + symbols[5], 24):
        if name(at).startswith(C23_PREFIX):
            struct.pack_into("<I", elf, at, read("I", at)[0] + len(C23_PREFIX))
    at, step = needs[4], -1
    while step != 0:
        _, count, _, first, step = read("HHIII", at)
        versions = {name(v + 8): v for v in range(at + first, at + first + 16 * count, 16)}
        for version, v in versions.items():
            if (found := re.fullmatch(r"GLIBC_2\.(\d+)", version)) and int(found[1]) > NEWEST_MINOR:
                oldest = versions["GLIBC_2.2.5"]
                for field in 0, 8:  # The hash and the name.
                    elf[v + field : v + field + 4] = elf[oldest + field : oldest + field + 4]
        at += step


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        library = bytearray(path.read_bytes())
        retarget(library)
        path.write_bytes(library)
