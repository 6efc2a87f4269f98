"""Reads the pickles in weights files without running code: a pickle may name only what is listed here."""

import _codecs
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple

import numpy as np
import torch

from cst_d2.runs import mmdetection

_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "torch.DoubleStorage": "float64",
    "torch.FloatStorage": "float32",
    "torch.HalfStorage": "float16",
    "torch.LongStorage": "int64",
    "torch.IntStorage": "int32",
    "torch.ByteStorage": "uint8",
    "torch.BoolStorage": "bool",
}


def _plain_data_globals() -> dict[str, Any]:
    """Returns the few classes and functions that a pickle of NumPy arrays needs, by the names that it gives them."""
    allowed: dict[str, Any] = {
        "collections.OrderedDict": OrderedDict,
        "_codecs.encode": _codecs.encode,
        "numpy.ndarray": np.ndarray,
        "numpy.dtype": np.dtype,
    }
    rebuilders = {
        "multiarray._reconstruct": np.empty(0).__reduce__()[0],
        "multiarray.scalar": np.float32(0).__reduce__()[0],
        "numeric._frombuffer": np.empty(1).__reduce_ex__(5)[0],
    }
    for name, function in rebuilders.items():
        allowed[f"numpy.core.{name}"] = function  # in files that NumPy 1 wrote
        allowed[f"numpy._core.{name}"] = function
    return allowed


_PLAIN_DATA = _plain_data_globals()


def load_data(file: Path) -> Any:
    """Returns the content of a .pkl file, or of a file that `torch.save` wrote.

    Raises:
        pickle.UnpicklingError: With "GLOBAL" and a name, if the file holds more than tensors, arrays and plain values.
            A damaged file can raise anything.
    """
    if file.suffix != ".pkl" and zipfile.is_zipfile(file):
        return _load_zip_format(file)
    with file.open("rb") as stream:
        return _DataUnpickler(stream).load() if file.suffix == ".pkl" else _load_old_format(stream)


class _Unread:
    """Stands in for an object of a checkpoint that the weights do not need. It takes any content, and keeps none."""

    def __init__(self, *_arguments: Any) -> None:
        pass

    def __setstate__(self, _state: Any) -> None:
        pass


def _load_zip_format(file: Path) -> Any:
    with zipfile.ZipFile(file) as archive:  # PyTorch writes checksums unless it is told not to, but never checks them
        if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
            raise zipfile.BadZipFile
    allowed: list[Any] = [(value, name) for name, value in _PLAIN_DATA.items()]
    allowed += [type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")]
    allowed += [(_Unread, name) for name in mmdetection.PICKLED_NAMES]
    with torch.serialization.safe_globals(allowed):
        return torch.load(file, map_location="cpu", weights_only=True)


class _DataUnpickler(pickle.Unpickler):
    """Reads arrays and plain values, and refuses everything else in the words that PyTorch's loader uses."""

    allowed: ClassVar[dict[str, Any]] = _PLAIN_DATA

    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream, encoding="latin1")

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self.allowed:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")
        return self.allowed[f"{module}.{name}"]


class _TensorPlace(NamedTuple):
    """Where a tensor's values lie in a file of the old format."""

    storage_key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _OldFormatUnpickler(_DataUnpickler):
    """Reads a `_TensorPlace` for each tensor, and notes the data type of each storage in `dtypes`."""

    allowed: ClassVar[dict[str, Any]] = {
        **_PLAIN_DATA,
        **_STORAGE_DTYPES,
        "torch._utils._rebuild_tensor_v2": lambda *arguments: _TensorPlace(*arguments[:4]),
        "torch._utils._rebuild_parameter": lambda place, *_: place,
    }

    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream)
        self.dtypes: dict[str, str] = {}

    def persistent_load(self, storage: Any) -> str:
        _, dtype, key, *_ = storage
        if dtype not in _STORAGE_DTYPES.values():
            raise pickle.UnpicklingError("unknown storage")
        self.dtypes[key] = dtype
        return key


def _load_old_format(stream: BinaryIO) -> Any:
    """Reads the format of PyTorch before 1.6, which PyTorch itself now reads only by running the file's code.

    Such a file has five pickles: a magic number, a version, a description of the machine, the content, and the keys of
    the storages. Each storage follows as its length and its values.
    """
    magic, _version, _machine = (_DataUnpickler(stream).load() for _ in range(3))
    if magic != _OLD_FORMAT_MAGIC:
        raise pickle.UnpicklingError("not a file of PyTorch's")
    unpickler = _OldFormatUnpickler(stream)
    content = unpickler.load()

    storage_keys = _DataUnpickler(stream).load()
    rest = memoryview(stream.read())
    storages = {}
    for key in storage_keys:
        length = int.from_bytes(rest[:8], "little")
        values = np.frombuffer(rest[8:], unpickler.dtypes[key], count=length)
        storages[key] = torch.from_numpy(values.copy())
        rest = rest[8 + values.nbytes :]

    def restored(value: Any, depth: int) -> Any:
        if isinstance(value, _TensorPlace):
            return storages[value.storage_key].as_strided(value.shape, value.strides, value.offset)
        if isinstance(value, dict) and depth > 0:
            return {key: restored(entry, depth - 1) for key, entry in value.items()}
        return value

    return restored(content, depth=2)  # the weights are the content itself, or one of its entries
