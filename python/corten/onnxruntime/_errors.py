"""ONNX Runtime's exceptions. Each is a `corten.Error` too."""

from collections.abc import Callable
from typing import NoReturn

import corten


class Fail(corten.Error):
    """Anything that has no class of its own."""


class InvalidArgument(corten.InputError):
    """The caller's arrays or options are wrong."""


class NoSuchFile(corten.FileError):
    """A file could not be read."""


class InvalidGraph(corten.ModelError):
    """The model contradicts itself."""


class InvalidProtobuf(InvalidGraph):
    """The file is no model, or a damaged one. Corten does not tell this from its base."""


class Unimplemented(corten.UnsupportedError, NotImplementedError):
    """Corten lacks an operator, a call or an option. Programs know it as `NotImplemented`."""


class EPFail(corten.BackendError):
    """An execution provider is missing or failed."""


class RuntimeException(corten.OutOfMemoryError):
    """An allocation was refused."""


_CLASSES: dict[type[corten.Error], type[corten.Error]] = {
    corten.InputError: InvalidArgument,
    corten.FileError: NoSuchFile,
    corten.ModelError: InvalidProtobuf,
    corten.UnsupportedError: Unimplemented,
    corten.BackendError: EPFail,
    corten.OutOfMemoryError: RuntimeException,
}


def translated(error: corten.Error) -> corten.Error:
    return _CLASSES.get(type(error), Fail)(str(error))


def lacking(what: str) -> Callable[..., NoReturn]:
    """A method that says what Corten lacks."""

    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise Unimplemented(f"Corten does not implement {what}")

    return refuse
