"""The options of sessions and runs. Those that only tune ONNX Runtime or its log are kept, and have no effect."""

from dataclasses import dataclass, field
from enum import IntEnum

import corten
from corten._core import check_config_entry
from corten.onnxruntime._errors import lacking, translated


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


# With slots, setting an option that is not listed is an error.
@dataclass(slots=True, eq=False)
class _Options:
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"the options have no entry {key!r}")
        return self._entries[key]


@dataclass(slots=True, eq=False)
class SessionOptions(_Options):
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    _overrides: dict[str, int] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        try:
            check_config_entry(key, value)
        except corten.Error as error:
            raise translated(error) from None
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._overrides[name] = size

    add_free_dimension_override_by_denotation = lacking("overrides by denotation; override the axis by its name")
    add_initializer = add_external_initializers = lacking("weights that are given apart from the model")
    add_external_initializers_from_files_in_memory = add_initializer
    register_custom_ops_library = lacking("ONNX Runtime's custom operators")
    add_provider = add_provider_for_devices = lacking("providers in the options; give the session `providers`")
    set_provider_selection_policy = add_provider


@dataclass(slots=True, eq=False)
class RunOptions(_Options):
    only_execute_path_to_fetches: bool = False
    _cancel: corten.Cancel = field(default_factory=corten.Cancel, repr=False)
    _is_terminated: bool = False

    @property
    def terminate(self) -> bool:
        """Makes the runs that have these options fail, also while they are under way."""
        return self._is_terminated

    @terminate.setter
    def terminate(self, value: bool) -> None:
        if value:
            self._cancel.cancel()
        elif self._is_terminated:
            self._cancel = corten.Cancel()
        self._is_terminated = bool(value)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)

    add_active_adapter = lacking("LoRA adapters")
