"""An architecture's keys in a GGUF header, each checked for its type and its range."""

import math
import struct
from collections.abc import Mapping
from typing import Any

from anycard.checkpoint.faults import Unreadable
from anycard.checkpoint.gguf.header import Header
from anycard.checkpoint.storage import Storage

CONVERT_AGAIN = "Use another upload of the model, or convert it again with llama.cpp."
USE_SAFETENSORS = "Use the model's safetensors release, or run this file with llama.cpp."
MAX_SIZE = 1 << 24  # Of a width, a count of heads or a context.
FLOAT32_DIGITS = 9


class Metadata:
    """Keys are named without the architecture's prefix. One with no default is required."""

    def __init__(self, storage: Storage, header: Header, architecture: str) -> None:
        self._storage = storage
        self._values: Mapping[str, Any] = header.metadata
        self.tensors = header.tensors
        self.architecture = architecture
        self.path = storage.path(header.files[0])

    def has(self, key: str) -> bool:
        return f"{self.architecture}.{key}" in self._values

    def get(self, key: str, default: Any = None) -> Any:
        value = self._values.get(f"{self.architecture}.{key}", default)
        if value is None:
            raise self.damaged(f"has no {self.architecture}.{key}")
        return value

    def size(
        self, key: str, default: int | None = None, least: int = 1, most: int = MAX_SIZE
    ) -> int:
        """Converters may give a size once for each layer. Those must then be the same."""
        value = self.get(key, default)
        if isinstance(value, list) and len(set(value)) > 1:
            raise self.unsupported(f"has a different {self.architecture}.{key} in some layers")
        return self._size(
            key, value[0] if isinstance(value, list) and value else value, least, most
        )

    def sizes(self, key: str, layers: int, default: int | None = None, least: int = 1) -> list[int]:
        value = self.get(key, default)
        each = self._each(key, value, layers) if isinstance(value, list) else [value] * layers
        return [self._size(key, one, least, MAX_SIZE) for one in each]

    def number(self, key: str, default: float | None = None, may_be_zero: bool = False) -> float:
        value = self.get(key, default)
        is_number = type(value) in (int, float) and 0 <= value < 1e30
        if not is_number or not (value or may_be_zero):
            raise self.malformed(key, "a positive number")
        return shortest(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.malformed(key, "true or false")
        return value

    def flags(self, key: str, layers: int) -> list[bool]:
        each = self._each(key, self.get(key), layers)
        if not all(value in (0, 1) for value in each):
            raise self.malformed(key, "true or false for each layer")
        return [bool(value) for value in each]

    def rows(self, tensor: str) -> int:
        """Of a matrix, or of each matrix in a stack."""
        if tensor not in self.tensors or len(self.tensors[tensor].shape) < 2:
            raise self.damaged(f"has no matrix {tensor}")
        return self.tensors[tensor].shape[-2]

    def vector(self, tensor: str, length: int) -> tuple[float, ...]:
        """The values of a small tensor that stands for a setting."""
        info = self.tensors[tensor]
        if info.type.name != "F32" or info.shape != (length,):
            raise self.damaged(f"has a {tensor} that is not {length} values in F32")
        data = self._storage.read(info.file, info.offset, info.bytes)[0]
        values = struct.unpack(f"<{length}f", data) if len(data) == info.bytes else (math.nan,)
        if not all(0 < value < math.inf for value in values):
            raise self.damaged(f"has a {tensor} whose values are not all positive")
        return values

    def malformed(self, key: str, wanted: str) -> Unreadable:
        name = f"{self.architecture}.{key}"
        return self.damaged(f"gives {name} as {self._values.get(name)!r:.60}, not {wanted}")

    def damaged(self, fault: str) -> Unreadable:
        return Unreadable("bad-config", f"{self.path} {fault}", CONVERT_AGAIN)

    def unsupported(self, feature: str) -> Unreadable:
        cause = f"{self.path} {feature}, which this engine does not serve from GGUF"
        return Unreadable("unsupported-architecture", cause, USE_SAFETENSORS)

    def _size(self, key: str, value: Any, least: int, most: int) -> int:
        if type(value) is not int or not least <= value <= most:
            raise self.malformed(key, f"a whole number from {least} to {most:,}")
        return value

    def _each(self, key: str, value: Any, layers: int) -> list[Any]:
        """The list may go on, with the layers that predict further tokens."""
        if not isinstance(value, list) or len(value) < layers:
            raise self.malformed(key, f"a value for each of {layers} layers")
        return value[:layers]


def shortest(value: float) -> float:
    """The number that config.json had before it became a float32: 1e-06, not 9.99999997e-07."""
    stored = struct.pack("<f", value)
    for digits in range(1, FLOAT32_DIGITS):
        if struct.pack("<f", rounded := float(f"{value:.{digits}g}")) == stored:
            return rounded
    return float(value)
