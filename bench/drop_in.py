"""Times published programs on the real ONNX Runtime and through Corten's redirect, and compares their results.

python bench/drop_in.py [magika rapidocr piper silero]

It needs `pip install magika rapidocr piper-tts silero-vad`, and downloads one voice for Piper.
"""

import argparse
import pickle
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

TEXT = (
    "The harbour was quiet when the ferry came in. Two gulls argued over a crust of bread. "
    "Nobody had told the captain that the timetable had changed, so he waited for an hour. "
    "At last a boy on a bicycle brought the news. It began to rain as they turned back toward the island."
)
# A job gives labels, which must be equal, and numbers, which must be close.
Job = Callable[[], tuple[list[Any], Any]]


def magika() -> Job:
    """Identifies up to 100 files of Python's own library."""
    model = import_module("magika").Magika()
    paths = sorted(path for path in Path(textwrap.__file__).parent.glob("[a-r]*/*.*") if path.is_file())[::5][:100]

    def job() -> tuple[list[Any], Any]:
        results = model.identify_paths(paths)
        return [str(result.output.label) for result in results], [result.score for result in results]

    return job


def rapidocr() -> Job:
    """Reads a page of eight lines."""
    from PIL import Image, ImageDraw, ImageFont

    engine, page = import_module("rapidocr").RapidOCR(), Image.new("RGB", (900, 600), "white")
    ImageDraw.Draw(page).text((40, 40), textwrap.fill(TEXT, 40), "black", ImageFont.load_default(36), spacing=28)

    def job() -> tuple[list[Any], Any]:
        result = engine(np.asarray(page))
        return [*result.txts, result.boxes.tolist()], result.scores

    return job


def piper() -> Job:
    """Speaks five sentences, with the noise turned off so that two runs can be compared."""
    from huggingface_hub import hf_hub_download

    name, package = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", import_module("piper")
    voice = package.PiperVoice.load(
        *(Path(".", hf_hub_download("rhasspy/piper-voices", name + end)) for end in ["", ".json"])
    )

    def job() -> tuple[list[Any], Any]:
        chunks = voice.synthesize(TEXT, package.SynthesisConfig(noise_scale=0, noise_w_scale=0))
        sentences = [chunk.audio_float_array for chunk in chunks]
        return [len(samples) for samples in sentences], np.concatenate(sentences)

    return job


def silero() -> Job:
    """Finds the speech in a minute of sound: Piper's sentences, with pauses."""
    package, speech = import_module("silero_vad"), np.load(Path(sys.argv[-1]).with_name("speech.npy"))
    model, sound = package.load_silero_vad(onnx=True), import_module("torch").from_numpy(speech)

    def job() -> tuple[list[Any], Any]:
        return package.get_speech_timestamps(sound, model), model.audio_forward(sound[:32000], 16000).numpy()

    return job


PROGRAMS = {program.__name__: program for program in [magika, rapidocr, piper, silero]}


def work(name: str, report: Path) -> None:
    """The first time includes importing the package and loading its models."""
    start, times = time.perf_counter(), []
    job = PROGRAMS[name]()
    for _ in range(6):
        result = job()
        times.append(time.perf_counter() - start)
        start = time.perf_counter()
    report.write_bytes(pickle.dumps((times[0], statistics.median(times[1:]), *result)))


def measure(name: str, launcher: list[str], folder: Path) -> Any:
    subprocess.run([sys.executable, *launcher, __file__, name, "--report", folder / "report"], check=True)
    return pickle.loads((folder / "report").read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--report", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.report:
        return work(arguments.programs[0], arguments.report)
    with tempfile.TemporaryDirectory() as scratch:
        if "silero" in arguments.programs:
            speech = piper()()[1]
            speech = np.interp(np.arange(0, len(speech), 22050 / 16000), np.arange(len(speech)), speech)
            np.save(Path(scratch, "speech.npy"), np.resize(np.pad(speech, 24000), 60 * 16000).astype(np.float32))
        for name in arguments.programs:
            launchers = [[], ["-m", "corten.onnxruntime"]]
            rounds = [[measure(name, own, Path(scratch)) for own in launchers] for _ in range(arguments.rounds)]
            (*_, labels, numbers), (*_, own_labels, own_numbers) = rounds[0]
            first, warm = 1e3 * np.median([[side[:2] for side in sides] for sides in rounds], axis=0).T
            print(
                f"{name}: first {first[0]:.0f} -> {first[1]:.0f} ms, warm {warm[0]:.1f} -> {warm[1]:.1f} ms, ", end=""
            )
            if labels == own_labels:
                print(
                    f"{len(labels)} equal labels, numbers within {np.abs(np.subtract(numbers, own_numbers)).max():.0e}"
                )
            else:
                print(f"different results:\n{labels}\n{own_labels}")


if __name__ == "__main__":
    main()
