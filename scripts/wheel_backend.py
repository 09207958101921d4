"""Builds the wheel with maturin, then makes its extension loadable by programs that have no Python.

The extension is also the TFLite delegate and the stand-in for ONNX Runtime, so that the wheel holds the engine once.
A loader refuses a library whose symbols it cannot all find, unless they are weak. No linker option weakens Python's, so
this does it afterwards. Python binds them as before; elsewhere they are null, and nothing that uses them is called.

As a script, it does the same to the libraries that it is given.
"""

import base64
import csv
import hashlib
import io
import os
import struct
import sys
import zipfile
from pathlib import Path
from typing import Any

ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
SECTION = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
DYNAMIC_SYMBOLS, UNDEFINED, WEAK = 11, 0, 2

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def weaken_python_symbols(library: bytes) -> bytes:
    """Any other kind of file stays as it is."""
    if not library.startswith(ELF_64_LITTLE_ENDIAN):
        return library
    result = bytearray(library)
    first, count = struct.unpack_from("<40xQ12xH", library)
    sections = list(SECTION.iter_unpack(library[first : first + count * SECTION.size]))
    _, _, _, _, start, size, strings, *_ = next(section for section in sections if section[1] == DYNAMIC_SYMBOLS)
    for place in range(start, start + size, SYMBOL.size):
        name, kind, visibility, section, *rest = SYMBOL.unpack_from(library, place)
        if section == UNDEFINED and library.startswith((b"Py", b"_Py"), sections[strings][4] + name):
            SYMBOL.pack_into(result, place, name, WEAK << 4 | kind & 0xF, visibility, section, *rest)
    return bytes(result)


def _record(files: dict[str, bytes], own_name: str) -> bytes:
    text = io.StringIO()
    for name, content in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
        csv.writer(text).writerow([name, "", ""] if name == own_name else [name, f"sha256={digest}", len(content)])
    return text.getvalue().encode()


def build_wheel(wheel_directory: str, *arguments: Any, **options: Any) -> str:
    name: str = __getattr__("build_wheel")(wheel_directory, *arguments, **options)
    with zipfile.ZipFile(Path(wheel_directory, name)) as wheel:
        entries = wheel.infolist()
        files = {entry.filename: weaken_python_symbols(wheel.read(entry)) for entry in entries}
    record = next(path for path in files if path.endswith(".dist-info/RECORD"))
    files[record] = _record(files, record)
    with zipfile.ZipFile(Path(wheel_directory, name), "w") as wheel:
        for entry in entries:
            wheel.writestr(entry, files[entry.filename], compresslevel=9)
    return name


def __getattr__(name: str) -> Any:
    """The other hooks are maturin's own."""
    return getattr(__import__("maturin"), name)


if __name__ == "__main__":
    for library in map(Path, sys.argv[1:]):
        library.write_bytes(weaken_python_symbols(library.read_bytes()))
