"""Runs each page's code blocks in order, in a folder that holds the files that they name.

A block after a line `<!-- not run: REASON -->` is reported as skipped, and one after `<!-- from: FILE -->` must quote
that file. Rust and C blocks use the libraries in the folder that CORTEN_C_BUILD names, and become the body of `main`
unless they have one.
"""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from pages import PAGES, blocks
from PIL import Image

from builders import EXAMPLE, ROOT, execute
from shared_data import shared

# Other people's models, by the names that the pages give them.
PUBLISHED = {
    "maia-1900.pb.gz": "lc0/maia-1900.pb.gz",
    "mobilenet_v2_int8.tflite": "tflite/mobilenet_v2_224_int8.tflite",
    "model.tflite": "tflite/tiny_kws_int8.tflite",
    "movenet.tflite": "tflite/movenet_lightning_int8.tflite",
    "pplcnet": "paddle/pplcnet_x0_25_textline_ori",
}
# Settings and printed output
NOT_CODE = {"", "json", "text", "toml"}
CODE = [(page, block) for page in PAGES for block in blocks(page) if block.language not in NOT_CODE]
EXAMPLES = [(page, block) for page, block in CODE if not block.source]
QUOTES = [block for _, block in CODE if block.source]


def write_files():
    shutil.copytree(EXAMPLE, "examples/shapes")
    shutil.copy(EXAMPLE / "model.onnx", ".")
    shutil.copy(EXAMPLE / "labels.txt", "classes.txt")
    for name in ["src", "pictures/star"]:
        os.makedirs(name)
    for name in ["photo.jpg", "pictures/star/1.jpg"]:
        Image.open(EXAMPLE / "star.png").convert("RGB").save(name)
    Path("val.txt").write_text("star/1.jpg 3\n")
    Path("app.py").write_text("import onnxruntime\n\nonnxruntime.InferenceSession('model.onnx')\n")
    image = np.random.default_rng(0).random((2, 3, 48, 48), np.float32)
    np.save("image.npy", image)
    np.savez("inputs.npz", image=image)
    np.savez("expected.npz", logits=onnxruntime.InferenceSession("model.onnx").run(None, {"image": image})[0])


def libraries():
    if "CORTEN_C_BUILD" not in os.environ:
        pytest.skip("CORTEN_C_BUILD is not set")
    return ROOT / os.environ["CORTEN_C_BUILD"]


def python(code):
    execute(sys.executable, "-c", f"import corten\nimport numpy as np\n{code}")


def shell(code):
    programs = 'python() { "$0" "$@"; }; corten() { python -m corten "$@"; }'
    # The package holds the command that `cargo run` would build.
    code = code.replace("cargo run --release -- ", "corten ")
    execute("bash", "-euo", "pipefail", "-c", f"{programs}\n{code}", sys.executable)


def rust(code):
    main = f"fn main() -> Result<(), Box<dyn std::error::Error>> {{\n{code}Ok(())\n}}"
    Path("src/main.rs").write_text(code if "fn main" in code else main)
    crates = [f"--extern={name}={libraries()}/lib{name}.rlib" for name in ["corten", "corten_micro", "corten_tools"]]
    execute("rustc", "--edition=2024", f"-Ldependency={libraries()}/deps", *crates, "src/main.rs")
    execute("./main")


def c(code):
    main = f"#include <corten.h>\n#include <stdio.h>\nint main(void) {{\n{code}}}\n"
    Path("src/main.c").write_text(code if "int main" in code else main)
    library = [f"-I{ROOT}/crates/corten-c/include", f"-L{libraries()}", f"-Wl,-rpath,{libraries()}", "-lcorten"]
    execute("cc", "-std=c99", "-Wall", "-Werror", "src/main.c", *library, "-o", "main")
    execute("./main")


RUNNERS = {"c": c, "python": python, "rust": rust, "sh": shell}


@pytest.mark.parametrize(("page", "block"), EXAMPLES, ids=[f"{page}:{block.line}" for page, block in EXAMPLES])
def test_example(page, block, tmp_path_factory, monkeypatch):
    if block.excuse:
        pytest.skip(f"{page}:{block.line} {block.excuse}")
    folder = tmp_path_factory.getbasetemp() / page
    folder.mkdir(parents=True, exist_ok=True)
    monkeypatch.chdir(folder)
    if not os.listdir():
        write_files()
    # A page's Python blocks make one program.
    earlier = [it for it in blocks(page) if it.line < block.line and it.language == block.language == "python"]
    code = "".join(it.code for it in [*earlier, block] if not (it.excuse or it.source))
    for name, source in PUBLISHED.items():
        if name in code and not os.path.exists(name):
            os.symlink(shared(source), name)
    RUNNERS[block.language](code)


@pytest.mark.parametrize("block", QUOTES, ids=lambda block: block.source)
def test_quote(block):
    lines = {line.strip() for line in (ROOT / block.source).read_text().splitlines()}
    assert [line for line in block.code.splitlines() if line.strip() not in lines] == []
