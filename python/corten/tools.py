"""Seeing inside a model: where its time goes, where its results go wrong, and how well it classifies.

These are the `corten` command's tools. Their keyword options are its flags: `normalize="imagenet"` is
`--normalize imagenet`, and `shape={"batch": 8}` is `--shape batch=8`.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from corten import _core
from corten._errors import InputError, UnsupportedError
from corten._model import Model, load

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    File = str | os.PathLike[str]
    Inputs = Mapping[str, ArrayLike | File] | File | Iterable[File] | None

__all__ = [
    "Inspection",
    "Profile",
    "Report",
    "accuracy",
    "compare",
    "doctor",
    "inspect",
    "make_inputs",
    "profile",
    "read_labels",
    "start_profiling",
    "stop_profiling",
]


class Report(dict[str, Any]):
    """What the command prints with `--json`. Printing it gives the command's text."""

    def __init__(self, report: tuple[str, str]) -> None:
        super().__init__(json.loads(report[0]))
        self._text = report[1].rstrip("\n")

    def __str__(self) -> str:
        return self._text


class Profile(Report):
    """The time of each step."""

    def __init__(self, native: _core.NativeProfile) -> None:
        super().__init__(native.report())
        self._native = native

    def html(self) -> str:
        """One page with the timeline, a roofline plot and the arena's map. Save it as UTF-8."""
        return self._native.html()

    def trace(self) -> str:
        """Every recorded call as Chrome trace JSON, which Perfetto opens."""
        return self._native.trace()


class Inspection(Report):
    """What a model holds, and how it would run."""

    dot: str | None = None
    """A drawing for Graphviz, unless the model cannot be planned."""


def profile(model: Model, inputs: Inputs = None, *, runs: int | None = None, **options: object) -> Profile:
    """Times each step over `runs` calls, or a second's worth. Inputs that are not given are generated."""
    if runs is not None and not (isinstance(runs, int) and 0 < runs < 2**32):
        raise InputError(f"runs must be a positive integer or None, not {runs!r}")
    return Profile(_core.profile(_loaded(model), *_arguments(inputs, options), runs))


def start_profiling(model: Model) -> None:
    """Times each step of the model's calls from now on, whichever thread makes them."""
    _core.start_profiling(_loaded(model))


def stop_profiling(model: Model) -> Profile:
    """The profile of up to a thousand of the latest calls since `start_profiling`."""
    return Profile(_core.stop_profiling(_loaded(model)))


def compare(
    model: Model,
    inputs: Inputs = None,
    against: File | Mapping[str, ArrayLike] = "reference",
    *,
    against_precision: str = "exact",
    **options: object,
) -> Report:
    """Checks the model's results against a backend's, a file's or the given arrays. See the report's "passed"."""
    baseline = dict(against) if isinstance(against, Mapping) else (os.fspath(against), against_precision)
    return Report(_core.compare(_loaded(model), *_arguments(inputs, options), baseline))


def accuracy(
    model: Model, folder: File, *, progress: Callable[[int, int], object] | None = None, **options: object
) -> Report:
    """Top-1 and top-5 over a folder of pictures. `progress` is told how many are done, and how many there are."""
    return Report(_core.accuracy(_loaded(model), os.fspath(folder), _flags(options), progress))


def inspect(model: Model | File, inputs: Inputs = None, **options: object) -> Inspection:
    """Describes a model and its plan. Given a path, it describes even a model that Corten cannot run."""
    if not isinstance(model, Model):
        path = model
        try:
            model = load(path)
        except UnsupportedError as error:
            return Inspection(_core.survey(os.fspath(path), str(error)))
    fields, dot = _core.inspect(model, *_arguments(inputs, options))
    report = Inspection(fields)
    report.dot = dot
    return report


def doctor() -> Report:
    """Tries each instruction set and GPU with real kernels."""
    return Report(_core.doctor())


def make_inputs(model: Model, files: Inputs = None, **options: object) -> dict[str, NDArray[Any]]:
    """What `model.run` takes, from pictures and tensor files. Inputs that no file gives are generated."""
    arrays, flags = _arguments(files, options)
    return _core.make_inputs(_loaded(model), flags) | arrays


def read_labels(path: File, classes: int) -> list[str]:
    """The names of so many classes, from a file with one a line."""
    return _core.read_labels(os.fspath(path), classes)


def _loaded(model: Model) -> Model:
    if not isinstance(model, Model):
        raise InputError(f"expected a model from corten.load, got {type(model).__name__}")
    return model


def _arguments(inputs: Inputs, options: Mapping[str, object]) -> tuple[dict[str, Any], list[str]]:
    """The inputs that are arrays, and a command line for all else."""
    arrays = {}
    if isinstance(inputs, Mapping):
        arrays = {name: value for name, value in inputs.items() if not isinstance(value, str | os.PathLike)}
        files = [f"{name}={os.fspath(it)}" for name, it in inputs.items() if isinstance(it, str | os.PathLike)]
    else:
        paths = [] if inputs is None else list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        files = [os.fspath(path) for path in paths if isinstance(path, str | os.PathLike)]
        if len(files) < len(paths):
            raise InputError("inputs must be files, or a dict from the inputs' names to arrays or files")
    return arrays, [*_flags(options), *(["--", *files] if files else [])]


def _flags(options: Mapping[str, object]) -> list[str]:
    def sizes(value: object) -> str:
        return "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)

    flags = []
    for key, value in options.items():
        flag = "--" + key.replace("_", "-")
        if value is None or isinstance(value, bool):
            flags += [flag] if value else []
        elif isinstance(value, Mapping):
            flags += [f"{flag}={name}={sizes(own)}" for name, own in value.items()]
        elif isinstance(value, Iterable) and not isinstance(value, str) and key not in ("shape", "size"):
            flags += [f"{flag}={item}" for item in value]
        else:
            flags.append(f"{flag}={sizes(value)}")
    return flags
