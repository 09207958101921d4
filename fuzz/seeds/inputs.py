"""A few inputs of each kind, after the byte that names the kind."""

from seeding import keep  # isort: skip

import io
import json

import numpy as np
from onnx import numpy_helper
from PIL import Image

ARRAY = np.arange(12, dtype=np.uint8).reshape(1, 3, 2, 2)
POSITIONS = [
    b"startpos moves e2e4 c7c5 e4e5 d7d5 e5d6 g8f6 g1f3 f6g8 f3g1",
    b"r3k2r/pP1pqpb1/bn2pnp1/2pPN3/1p2P3/2N2Q1p/PPPBBPPP/R3K2R w KQkq c6 0 1 moves e1g1 e8g8 b7a8q",
    b"position fen 1r1k2r1/8/8/8/8/8/8/1R1K2R1 b GBgb - 99 80",
    b"8/8/1K6/8/8/4k3/8/R7 w",
]
LABELS = [b"cat\r\ndog\r\nbird", b"0 background\n1: a\n2,b\n3\tc", b"{0: 'a',\n1: 'b',\n2: \"c\"}"]
LISTS = [b"a.png 1\na.png,2", b'file;class\n"a.png";cat\na.png dog\nb.png bird', b"2"]
TEXTS = [b"x, Float32 : 1 2 3 4 5 6 7 8 9 1e3 -1 nan", b"# a note\n[[1, 2, 3, 4],\n[5, 6, 7, 8],\n[9, 10, 11, 12]]"]
PLAIN = {"patch": [4, 4], "grid": [8, 8], "slices": 1, "unroll": 8, "lanes": 4, "buffers": 1, "padding": 1, "band": 1}
TILINGS = {
    "float32": {"plain": PLAIN | {"transposes": True}},
    "float16": {"mma": {"bands": 1, "groups": 1, "warps": [1] * 3}},
}
RESULT = {"device": "", "batch": 1, "m": 64, "n": 64, "k": 256, "transposed": [False, True], "microseconds": 1.5}


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


picture, turned = Image.fromarray(np.arange(60, dtype=np.uint8).reshape(4, 5, 3)), Image.Exif()
turned[0x112] = 6
files = [*TEXTS, numpy_helper.from_array(ARRAY, "x").SerializeToString()]
for array in (ARRAY, np.asfortranarray(ARRAY, ">f4"), ARRAY.astype(np.int64)):
    files += [
        written(lambda file, x=array, save=save: save(file, x)) for save in (np.save, np.savez, np.savez_compressed)
    ]
for mode, kind in [("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("P", "PNG"), ("LA", "PNG")]:
    files.append(written(lambda file, mode=mode, kind=kind: picture.convert(mode).save(file, kind, exif=turned)))
results = [
    json.dumps([RESULT | {"dtype": dtype, "tiling": tiling, "parts": parts}]).encode()
    for dtype, tiling in TILINGS.items()
    for parts in (1, 2)
]
kinds = {b"\1\2\3\4\5": POSITIONS, b"fb": files, b"l": LABELS, b"p": LISTS, b"s": [b"x=1x3x2x2", b"n=2,x=[2, 3]"]}
for letters, inputs in (kinds | {b"t": results}).items():
    keep(bytes([letter]) + content for letter in letters for content in inputs)
