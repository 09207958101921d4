"""Runs a Python program with `import onnxruntime` redirected to Corten."""

import os
import runpy
import shutil
import sys
from types import ModuleType

from corten.onnxruntime._redirect import FOLDER, install

USAGE = "usage: python -m corten.onnxruntime (SCRIPT | COMMAND | -m MODULE | -c CODE) [ARGUMENT ...]"


def redirect(arguments: list[str], home: str | None = None) -> None:
    """Sets up what Python would for the program. `home` replaces the working folder on the path."""
    sys.argv[:] = arguments
    if home and not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = home
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [FOLDER, os.environ.get("PYTHONPATH")]))
    install()


def main() -> None:
    match sys.argv[1:]:
        case ["-h" | "--help", *_]:
            print(f"{USAGE}\n\n{__doc__}")
        case ["-m", module, *rest]:
            redirect([module, *rest])
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            redirect(["-c", *rest])
            program = sys.modules["__main__"] = ModuleType("__main__")
            exec(code, vars(program))
        case [name, *rest] if not name.startswith("-"):
            script = name if os.path.exists(name) else shutil.which(name)
            if script is None:
                sys.exit(f"there is no script or command {name!r}")
            redirect([script, *rest], os.path.dirname(os.path.realpath(script)))
            runpy.run_path(os.path.abspath(script), run_name="__main__")
        case _:
            print(USAGE, file=sys.stderr)
            sys.exit(2)


if __name__ == "__main__":
    main()
