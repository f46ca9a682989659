"""`save` and `load`: how each kind of value is described in a file's manifest."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from nbquant._base import checks
from nbquant._base.blocks import Shape, grid_of
from nbquant._base.dtypes import E8M0, UINT8
from nbquant._base.eager import eager
from nbquant._base.printable import one_line_errors
from nbquant._interop.arrays import take, take_typed
from nbquant._observers.histogram import HistogramObserver
from nbquant._observers.inputs import InputObserver
from nbquant._observers.observer import MinMaxObserver, MovingAverageObserver, Observer, options_of
from nbquant._ops.quantized import Packed, Quantized
from nbquant._saving.archive import Reader, Writer, reading
from nbquant._values.descriptions import format_fields, format_from
from nbquant._values.qparams import QParams, scaling_of
from nbquant._values.rule import code_dtypes
from nbquant._values.scheme import Scheme, scheme_fields

_Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]

#: The format versions that introduced `Packed`, `InputObserver` and the layers.
_PACKED_VERSION, _INPUTS_VERSION, _LAYERS_VERSION = 2, 3, 4
#: That which introduced `scale_from`, and `scale_rule` for scales with a mantissa.
_SCALES_VERSION = 5
#: Their module is imported only for a file that holds one.
_LAYERS = ("PackedLinear", "QConv2d", "QLinear")
_OBSERVERS: dict[str, type[Observer]] = {
    kind.__name__: kind for kind in (MinMaxObserver, MovingAverageObserver, HistogramObserver)
}


@eager
@one_line_errors()
def save(path: _Path, values: Mapping[str, object]) -> None:
    """Writes named values to a safetensors file, which `load` reads.

    The file is replaced in one step, so a failure leaves the old one as it was.

    Args:
        path: A regular file, or a new name in a folder that exists.
        values: `QParams`, `Quantized`, `Packed`, schemes, built-in observers, the layers of
            `nbquant.nn`, and arrays of any library or device. A `Quantized` takes a byte or more
            for each code: `pack` it first.

    Raises:
        TypeError: A name is not a string, or a value would not come back as it is.
        ValueError: Codes do not fit their qparams, or `path` is a folder, pipe or device.
        OSError: The file cannot be written.

    >>> import tempfile
    >>> w = nq.quantize_dynamic(np.ones((8, 64), np.float32), nq.NF4)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     nq.save(f"{folder}/layer.safetensors", {"weight": w.pack(), "bias": np.zeros(8)})
    """
    path = _checked_path(path)
    checks.instance("values", values, Mapping)  # type: ignore[type-abstract]
    writer = Writer()
    manifest = {
        name: _describe(writer, checks.instance("each name in values", name, str), value)
        for name, value in values.items()
    }
    writer.write(path, manifest)


@one_line_errors()
def load(path: _Path) -> dict[str, Any]:
    """Reads what `save` wrote, in this release or an earlier one. No code in the file is run.

    Returns:
        The values by name, with every array as a NumPy array.

    Raises:
        ValueError: The file is damaged, in a newer format, beyond the limits of size and nesting,
            or was not written by `save`.
        OSError: It cannot be opened.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     nq.save(f"{folder}/qp.safetensors", {"input": nq.QParams("uint8", 0.5, 128)})
    ...     nq.load(f"{folder}/qp.safetensors")
    {'input': QParams(uint8, scale=0.5, zero_point=128)}
    """
    with reading(_checked_path(path)) as reader:
        return {name: _rebuild(reader, entry) for name, entry in reader.manifest().items()}


def _checked_path(path: Any) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a string or a path, not {type(path).__name__}")
    return Path(os.fsdecode(path))


def _describe(writer: Writer, name: str, value: Any) -> dict[str, Any]:
    def parts(**values: Any) -> dict[str, Any]:
        present = ((key, part) for key, part in values.items() if part is not None)
        return {key: _describe(writer, f"{name}.{key}", part) for key, part in present}

    kind = type(value).__name__
    if isinstance(value, Quantized):
        qparams = checks.instance(f"the qparams of {name!r}", value.qparams, QParams)
        _check_codes(f"the codes of {name!r}", value.codes, qparams)
        return {"type": "Quantized", "parts": parts(codes=value.codes, qparams=qparams)}
    if isinstance(value, Packed):
        writer.require(_PACKED_VERSION)
        arrays = parts(data=value.data, qparams=value.qparams)
        return {"type": "Packed", "options": {"shape": value.shape}, "parts": arrays}
    if isinstance(value, QParams):
        (format, stored_scale, zero_point), options = scaling_of(value).arguments()
        arrays = parts(
            stored_scale=stored_scale,
            zero_point=np.asarray(zero_point),
            tensor_scale=options.pop("tensor_scale"),
        )
        return {
            "type": "QParams",
            "format": format_fields(format),
            "options": options,
            "parts": arrays,
        }
    if isinstance(value, Scheme):
        options = scheme_fields(value)
        rounds_up = value.scale_rule == "rceil" and value.scale_format != E8M0.name
        if rounds_up or "scale_from" in options:
            writer.require(_SCALES_VERSION)
        return {"type": "Scheme", "format": options.pop("format"), "options": options}
    if type(value) in _OBSERVERS.values():
        state = parts(scheme=value.scheme, **value.state_dict())
        return {"type": kind, "options": options_of(value), "parts": state}
    if type(value) is InputObserver:
        writer.require(_INPUTS_VERSION)
        options = value.__getstate__()
        return {"type": kind, "parts": parts(**options.pop("state")), "options": options}
    if kind in _LAYERS and type(value).__module__ == "nbquant.nn":
        from nbquant.nn._stored import taken_apart

        writer.require(_LAYERS_VERSION)
        arrays, options = taken_apart(value)
        return {"type": kind, "options": options, "parts": parts(**arrays)}
    device, array = take(repr(name), value)
    if array.dtype.kind in "OUS" and not isinstance(value, np.ndarray):
        raise TypeError(
            f"{name!r} must be a QParams, Quantized, Packed, Scheme, built-in observer, layer of "
            f"nbquant.nn or array, not {kind}"
        )
    return {"type": "array", **writer.add(name, device.download(array))}


def _check_codes(name: str, codes: Any, qparams: QParams) -> None:
    """The codes must have a type and shape that `dequantize` takes, if need be after `unpack`."""
    format = qparams.format
    array = take_typed(name, codes, code_dtypes(format))[1]
    shape = tuple(array.shape)
    misfit = _misfit(shape, qparams)
    if misfit and shape and array.dtype == UINT8:
        unpacked = [(*shape[:-1], count) for count in _packed_counts(shape[-1], format.bits)]
        if not all(_misfit(candidate, qparams) for candidate in unpacked):
            return
    if misfit:
        raise ValueError(f"{name}, of shape {shape}, must fit their qparams: {misfit}")


def _misfit(shape: Shape, qparams: QParams) -> str | None:
    scaling = scaling_of(qparams)
    try:
        scaling.check_fits(grid_of(shape, scaling.granularity))
    except ValueError as error:
        return str(error)
    return None


def _packed_counts(size: int, least_bits: int) -> set[int]:
    """The numbers of codes that `pack` can turn into `size` bytes."""
    return {
        count
        for bits in range(least_bits, 8)
        for count in range(8 * max(size - 1, 0) // bits + 1, 8 * size // bits + 1)
    }


def _rebuild(reader: Reader, entry: dict[str, Any]) -> Any:
    kind, options = entry["type"], entry.get("options", {})
    parts = {key: _rebuild(reader, part) for key, part in entry.get("parts", {}).items()}
    if kind == "array":
        return reader.array(entry)
    if kind == "Quantized":
        return Quantized(**parts)
    if kind == "Packed":
        return Packed(**parts, **options)
    if kind == "QParams":
        return QParams.from_stored(format_from(**entry["format"]), **parts, **options)
    if kind == "Scheme":
        return Scheme(format_from(**entry["format"]), **options)
    if kind == "InputObserver":
        return InputObserver(**options).load_state_dict(parts)
    if kind in _LAYERS:
        from nbquant.nn._stored import put_together

        return put_together(kind, **parts, **options)
    observer = _OBSERVERS[checks.choice("an observer's type", kind, _OBSERVERS)]
    return observer(parts.pop("scheme"), **options).load_state_dict(parts)
