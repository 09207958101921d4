"""Reads and changes `.corten` files, as docs/saving.md describes them."""

import struct

import xxhash

MODEL, NEIGHBOUR, GRAPHS, CONSTANTS = 1, 2, 4, 5
BLOCK = 1 << 22


def sections(file):
    """For each kind, where the name of its first section starts, and where its contents lie."""
    found, at = {}, 24
    for _ in range(struct.unpack_from("<I", file, 12)[0]):
        kind, name, start, length = struct.unpack_from("<IIQQ", file, at)
        found.setdefault(kind, (at + 24, slice(start, start + length)))
        at += 24 + name
    return found


def body(file):
    return file[: struct.unpack_from("<Q", file, 16)[0]]


def sealed(body):
    blocks = [body[start : start + BLOCK] for start in range(0, len(body), BLOCK)]
    return body + b"".join(struct.pack("<Q", xxhash.xxh3_64_intdigest(x, seed)) for seed, x in enumerate(blocks))


def patched(file, at, replacement):
    """With its checksums right."""
    return sealed(file[:at] + replacement + body(file)[at + len(replacement) :])


def graphs_alone(file):
    """No importer can read its model."""
    return patched(file, sections(file)[MODEL][1].start, b"<html>  ")
