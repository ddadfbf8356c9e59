"""An InferenceSession is a compiled model behind ONNX Runtime's interface."""

from __future__ import annotations

import functools
import os
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from tvmsched import api
from tvmsched.codegen import cache
from tvmsched.compiler import driver
from tvmsched.errors import Error, InputError
from tvmsched.frontends.onnx import reader
from tvmsched.model import Model
from tvmsched.model.specialiser import depth_of_user
from tvmsched.ort import errors, options
from tvmsched.ort import providers as known_providers
from tvmsched.ort.binding import IOBinding
from tvmsched.ort.description import Description, ModelMetadata, NodeArg
from tvmsched.ort.options import GraphOptimizationLevel, RunOptions, SessionOptions
from tvmsched.ort.values import OrtValue
from tvmsched.partition import files
from tvmsched.runtime.formats import saved
from tvmsched.runtime.host import interrupts
from tvmsched.runtime.plan import Plan

T = TypeVar("T")
Feed = Mapping[str, Any]


class InferenceSession:
    """A session runs an ONNX model from a path or bytes, or a file that `Model.save` wrote."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, not {type(path_or_bytes).__name__}")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options is a tvmsched.ort.SessionOptions, not {sess_options!r}")
        if kwargs.get("read_config_from_model"):
            raise errors.Unimplemented("options are not read from a model: pass a SessionOptions")
        # Clients read these two, though they are private in ONNX Runtime too.
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if self._model_bytes is not None else os.fsdecode(path_or_bytes)
        self._sess_options = sess_options or SessionOptions()
        self._is_profiling, self._profiled = self._sess_options.enable_profiling, dict[str, Any]()
        if path := self._sess_options.optimized_model_filepath:
            message = f"tvmsched writes no optimised ONNX to {path}: it has a cache of its own"
            warnings.warn(message, stacklevel=depth_of_user())
        try:
            source, self._plans = self._read()
            self._description = Description(source)
            self._source = self._description.with_sizes(
                self._sess_options._sizes, self._sess_options._denoted_sizes
            )
        except Error as error:
            raise errors.translated(error) from None
        InferenceSession.set_providers(self, providers, provider_options)
        self._order = tuple(x.name for x in self._compiled.inputs)
        self._input_names = (*self._order, *(x.name for x in source.defaults))
        self._output_names = {x: i for i, x in enumerate(self._compiled.output_names)}

    def _read(self) -> tuple[saved.Source, Sequence[Plan]]:
        path, given = self._model_path, self._sess_options
        if path is not None and not os.path.exists(path):
            raise errors.NoSuchFile(f"cannot read {path}: there is no such file")
        if path is not None and driver.is_saved(Path(path)):
            if given._initializers:
                raise errors.Unimplemented(f"{path} is a saved model: replace initializers in ONNX")
            return saved.load(Path(path))
        folder = given._entries.get(options.DATA_FOLDER)
        model = self._model_bytes if path is None else path
        spool = [cache.folder(), None]
        return reader.read(model, spool, given._initializers, Path(folder) if folder else None), ()

    def set_providers(
        self,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        """Compile the model for the first of these providers that is available."""
        given = self._sess_options
        try:
            usable = known_providers.usable(providers, provider_options)
            # With no providers, a saved model keeps its own devices.
            placing = known_providers.placing(usable) if providers else {}
            placing["state"] = None
            if given.graph_optimization_level == GraphOptimizationLevel.ORT_DISABLE_ALL:
                placing["exact"] = True
            if given._entries.get(options.NO_FALLBACK) == "1":
                if next(iter(usable)) == known_providers.CPU:
                    raise InputError(
                        f"{options.NO_FALLBACK} is set, but there is no other provider"
                    )
                placing["fallback"] = None
            threads = given.intra_op_num_threads if given.intra_op_num_threads > 0 else None
            self._compiled = api.prepare(self._source, self._plans, None, threads, **placing)
        except Error as error:
            raise errors.translated(error) from None
        self._providers = usable

    def get_model(self) -> Model:
        """Return the `ts.Model` that runs the session, for its placement, profile or `save`."""
        return self._compiled

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(given) for name, given in self._providers.items()}

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def disable_fallback(self) -> None:
        """Do nothing. The config entry `session.disable_cpu_ep_fallback` forbids falling back."""

    def enable_fallback(self) -> None:
        """Do nothing, since a device that fails falls back to the CPU by default."""

    @functools.cached_property
    def _inputs_meta(self) -> list[NodeArg]:
        return list(map(self._description.argument, self._compiled.inputs))

    @functools.cached_property
    def _outputs_meta(self) -> list[NodeArg]:
        return list(map(self._description.argument, self._compiled.outputs))

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._description.overridable()

    def get_modelmeta(self) -> ModelMetadata:
        return self._description.metadata()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Return the outputs of these names, or all of them."""
        if not isinstance(output_names, list | tuple | None):
            raise TypeError(f"output_names is a list of names or None, not {output_names!r}")
        return self._call(self._outputs_of, output_names, input_feed, run_options)

    def _outputs_of(self, names: Sequence[str] | None, feed: dict[str, Any]) -> list[Any]:
        model = self._compiled
        if not names:
            return model(**feed)
        known, wanted = self._output_names, {*names}
        # Skipping the other outputs' kernels costs more than a small model does.
        if wanted == known.keys() or (model._was_small and wanted <= known.keys()):
            results = model(**feed)
            return [results[known[name]] for name in names]
        return model.run(feed, outputs=names)

    def _call(
        self,
        action: Callable[[Any, dict[str, Any]], T],
        wanted: Any,
        given: Feed,
        run_options: RunOptions | None,
    ) -> T:
        """Run an action on a feed as a model takes it, and raise errors as ONNX Runtime does."""
        try:
            feed = {
                name: x._value if type(x) is OrtValue else x
                for name, x in given.items()
                if x is not None or name in self._order
            }
        except AttributeError:
            raise TypeError("input_feed maps the inputs' names to arrays") from None
        if self._is_profiling:
            self._profiled = feed
        try:
            if run_options is None:
                return action(wanted, feed)
            with interrupts.obeying(run_options._flag):
                interrupts.check()
                return action(wanted, feed)
        except interrupts.Stopped:
            raise errors.Fail("the run was stopped, since RunOptions.terminate is set") from None
        except Error as error:
            if not self._widen(feed):
                raise errors.translated(error) from None
        return self._call(action, wanted, given, run_options)

    def _widen(self, feed: Feed) -> bool:
        """Let scalar inputs have any shape if the feed needs it, as ONNX Runtime always does."""
        source = self._compiled._source
        ranked = {name for name, x in feed.items() if getattr(x, "shape", None)}
        inputs = tuple(
            replace(x, shape=None) if x.shape == () and x.name in ranked else x
            for x in source.inputs
        )
        if inputs == source.inputs:
            return False
        # These stay as they were declared.
        self.get_inputs()
        self.get_outputs()
        self._compiled = api.prepare(
            replace(source, inputs=inputs), (), None, self._compiled._threads
        )
        return True

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Feed,
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on another thread, which gives `callback` the outputs, `user_data` and any error."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                outputs, message = self.run(output_names, feed, run_options), ""
            except (Error, TypeError) as error:
                outputs, message = [], str(error)
            callback(outputs, user_data, message)

        threading.Thread(target=work, name="tvmsched").start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if iobinding._session is not self:
            raise errors.InvalidArgument("the binding belongs to another session")
        self._call(self._fill, iobinding, iobinding._inputs, run_options)

    def _fill(self, binding: IOBinding, feed: dict[str, Any]) -> None:
        binding._run(self._compiled, feed)

    def end_profiling(self) -> str:
        """Profile the latest run's inputs, and return the name of the timeline's file."""
        if not self._is_profiling:
            return ""
        path = f"{self._sess_options.profile_file_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}.json"
        feed, self._is_profiling, self._profiled = self._profiled, False, {}
        if feed:
            self._compiled.profile(**feed).save_trace(path)
        else:
            files.write(path, "[]")
        return path
