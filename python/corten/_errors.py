"""The errors that Corten raises."""


class Error(Exception):
    """The base of every error that Corten raises."""


class FileError(Error, OSError):
    """A file could not be read or written."""


class ModelError(Error):
    """The file is not a model, or the model contradicts itself."""


class UnsupportedError(Error):
    """The model is valid but uses something that Corten lacks."""


class InputError(Error, ValueError):
    """The caller's arrays or options are wrong."""


class BackendError(Error):
    """A backend is missing or failed."""


class OutOfMemoryError(Error, MemoryError):
    """An allocation was refused, by the system or by the model's limit."""


class CancelledError(Error):
    """A `corten.Cancel` stopped the call."""


class TimedOutError(Error, TimeoutError):
    """The call's time was up."""


# Tracebacks then show the names that users catch.
for _class in (Error, *Error.__subclasses__()):
    _class.__module__ = "corten"
