"""A session's options are each honoured, known to leave the answer alone, or refused."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from tvmsched.ort.errors import InvalidArgument, Unimplemented
from tvmsched.ort.values import OrtValue
from tvmsched.runtime.host import interrupts

NO_FALLBACK = "session.disable_cpu_ep_fallback"
DATA_FOLDER = "session.model_external_initializers_file_folder_path"
# These entries are about ONNX Runtime's own threads, memory, files, logs and rewrites of the graph.
# x64quantprecision asks for sums of bytes that don't saturate, which ours never do.
_WITHOUT_EFFECT = re.compile(
    r"""session\.(int(ra|er)_op(\.\w+|_thread_affinities) | dynamic_block_base | force_spinning_stop
        | disable_prepacking | prepack\.\w+ | use_\w+ | external_data_loader\.\w+ | log_\w+
        | (load|save)_model_format | optimized_model_\w+ | allow_released_opsets_only
        | strict_shape_type_inference | disable_aot_function_inlining | x64quantprecision
        | qdqisint8allowed | disable_double_qdq_remover | graph_optimizations_loop_level
        | enable_(cpu_mem_arena|mem_pattern))
    | optimization\.(disable_specified_optimizers|minimal_build_optimizations|constant_folding_\w+)
    | memory\.enable_memory_arena_shrinkage | disable_synchronize_execution_providers
    | gpu_graph_id""",
    re.VERBOSE,
)
# These are off by default, and would change the answer or ask for work that is not done here.
_SWITCHES = re.compile(r"session\.set_denormal_as_zero|\w+\.(\w+_)?(enable|disable)(_\w+)?")
_RESERVED = ("ep.", "memory.", "mlas.", "optimization.", "session.")


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def _check_entry(key: str, value: str) -> None:
    """Refuse an entry that ONNX Runtime acts on and we don't. Other keys are the client's own."""
    if not (isinstance(key, str) and isinstance(value, str)):
        raise InvalidArgument(f"a config entry is two strings, not {key!r} and {value!r}")
    is_off = value == "0" and _SWITCHES.fullmatch(key)
    if key.startswith(_RESERVED) and not (is_off or _WITHOUT_EFFECT.fullmatch(key)):
        raise Unimplemented(
            f"tvmsched can't honour {key}={value}, which may change the answer: leave it out"
        )


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise InvalidArgument(f"there is no config entry {key!r}")
    return entries[key]


@dataclass(slots=True, eq=False, kw_only=True)
class SessionOptions:
    """These are the options of an InferenceSession. Setting one that doesn't exist is an error."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, repr=False)
    _denoted_sizes: dict[str, int] = field(default_factory=dict, repr=False)
    _initializers: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        if key not in (NO_FALLBACK, DATA_FOLDER):
            _check_entry(key, value)
        self._entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        self._sizes[name] = _size(name, size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self._denoted_sizes[denotation.upper()] = _size(denotation, size)

    def add_initializer(self, name: str, value: OrtValue, /) -> None:
        """Replace the initializer of this name, in the models that have one."""
        if not (isinstance(value, OrtValue) and value.is_tensor()):
            raise InvalidArgument(f"the initializer {name!r} must be an OrtValue of a tensor")
        self._initializers[name] = value.numpy()

    def add_external_initializers(
        self, names: Sequence[str], values: Sequence[OrtValue], /
    ) -> None:
        if len(names) != len(values):
            raise InvalidArgument(f"got {len(names)} names for {len(values)} initializers")
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def register_custom_ops_library(self, path: str, /) -> NoReturn:
        raise Unimplemented(
            f"tvmsched can't run the operators in {path}: supply them with ts.register_op"
        )


def _size(name: str, size: int) -> int:
    if not hasattr(size, "__index__") or size < 0:
        raise InvalidArgument(f"the size of {name!r} must be a whole number, not {size!r}")
    return int(size)


@dataclass(slots=True, eq=False, kw_only=True)
class RunOptions:
    """These are the options of a run. Setting `terminate` stops the runs that have them."""

    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _flag: interrupts.Flag = field(default_factory=interrupts.Flag, repr=False)

    @property
    def terminate(self) -> bool:
        return bool(self._flag.word[0])

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._flag.word[0] = bool(value)

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        _check_entry(key, value)
        self._entries[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key)
