"""Execution providers. The CPU's and CUDA's are Corten's backends of those names."""

import warnings
from collections.abc import Mapping, Sequence
from functools import cache

import corten
from corten.onnxruntime._errors import EPFail, InvalidArgument

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

ProviderOptions = Mapping[str, object]
Providers = Sequence[str | tuple[str, ProviderOptions]]


@cache
def _has_cuda() -> bool:
    return "cuda" in corten.backends()


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    return [CUDA, CPU] if _has_cuda() else [CPU]


def get_device() -> str:
    return "GPU" if _has_cuda() else "CPU"


def choose(providers: Providers | None, options: Sequence[ProviderOptions] | None) -> dict[str, dict[str, str]]:
    """The options of each provider that will be used, in order of preference. The CPU's is always among them."""
    if isinstance(providers, str) or (options and len(options) != len(providers or ())):
        raise InvalidArgument("providers must be a list, and provider_options a list of the same length")
    asked: dict[str, dict[str, str]] = {}
    for number, entry in enumerate(providers or [CPU]):
        name, own = (entry, options[number] if options else {}) if isinstance(entry, str) else entry
        asked.setdefault(name, {key: str(value) for key, value in own.items()})
    chosen = {name: own for name, own in asked.items() if name == CPU or (name == CUDA and _has_cuda())}
    if missing := [name for name in asked if name not in chosen]:
        message = f"Corten has no {' or '.join(missing)} on this machine, only {get_available_providers()}"
        if not chosen:
            raise EPFail(f"{message}. To fall back, add {CPU} to the providers.")
        warnings.warn(message, stacklevel=4)
    chosen.setdefault(CPU, {})
    return chosen


def backend(provider: str, options: Mapping[str, str]) -> str:
    """CUDA's other options tune cuDNN and memory."""
    return "cpu" if provider == CPU else f"cuda:{options.get('device_id', 0)}"
