"""Counts what the Arm kernels' inner loops execute, since an emulator cannot time them.

    scripts/cross python bench/arm_loops.py [PATTERN]

It builds the CPU crate for aarch64 as it ships, and lists the branchless loops that multiply, in the functions whose
names match the pattern. A spill is a vector register that such a loop stores, or loads from the stack.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator

TARGET = "aarch64-unknown-linux-gnu"
PRODUCTS = {"fmla": 4, "smlal": 4, "smlal2": 4, "smull": 8, "smull2": 8, "sdot": 16, "smmla": 32}
SPILL = r"st\w+ [qds]\d|ld\w+ [qds]\d.*\[(sp|x29)"

Instruction = tuple[int, str, str]


def functions() -> Iterator[tuple[str, list[Instruction]]]:
    build = ["cargo", "rustc", "--release", "-Zbuild-std", "--target", TARGET, "--package", "corten-cpu"]
    # With these names, a function says which tile it is.
    subprocess.run([*build, "--", "-Csymbol-mangling-version=v0"], check=True)
    library = f"{os.environ['CARGO_TARGET_DIR']}/{TARGET}/release/libcorten_cpu.rlib"
    dump = ["aarch64-linux-gnu-objdump", "--disassemble", "--demangle", "--no-show-raw-insn", library]
    for function in subprocess.run(dump, capture_output=True, text=True, check=False).stdout.split("\n\n"):
        if name := re.match(r"[0-9a-f]+ <(.*)>:", function):
            lines = re.findall(r"^ *([0-9a-f]+):\t(\S+)\t?(.*)", function, re.MULTILINE)
            yield name[1], [(int(address, 16), mnemonic, operands) for address, mnemonic, operands in lines]


def straight_loops(code: list[Instruction]) -> Iterator[list[Instruction]]:
    """Each run of instructions that a branch back repeats, and that holds no other branch."""
    block: list[Instruction] = []
    for address, mnemonic, operands in code:
        block.append((address, mnemonic, operands))
        if re.fullmatch(r"b|b\..*|br|ret|[ct]bn?z", mnemonic):
            target = re.search(r"([0-9a-f]+) <", operands)
            if target and block[0][0] <= int(target[1], 16) < address:
                yield [instruction for instruction in block if instruction[0] >= int(target[1], 16)]
            block = []


def main() -> None:
    pattern = sys.argv[1] if sys.argv[1:] else r"tile::(Product|Block)"
    rows = set()
    for name, code in functions():
        short = re.sub(r"corten_cpu::|kernels::|simd::|(integers::)?neon::|half::\w+::|::\{closure#\d\}", "", name)
        short = re.sub(r".*(enter|with_\w+)::<\S+ |: usize|: u8", "", short)
        for loop in straight_loops(code) if re.search(pattern, short) else []:
            multiplies = [PRODUCTS[mnemonic] for _, mnemonic, _ in loop if mnemonic in PRODUCTS]
            loads = sum(mnemonic.startswith("ld") for _, mnemonic, _ in loop)
            spills = sum(bool(re.match(SPILL, f"{mnemonic} {operands}")) for _, mnemonic, operands in loop)
            if multiplies:
                rows.add((short, sum(multiplies), len(multiplies), len(loop), loads, spills))
    print("products multiplies instructions loads spills  function")
    for short, products, count, instructions, loads, spills in sorted(rows):
        print(f"{products:8} {count:10} {instructions:12} {loads:5} {spills:6}  {short}")


if __name__ == "__main__":
    main()
