"""Reads a binary file whose counts and lengths cannot be trusted."""

import os
from io import BufferedReader
from pathlib import Path


class Cursor:
    def __init__(self, file: BufferedReader, path: Path, limit: int | None = None) -> None:
        """Nothing past the first `limit` bytes is read."""
        self._file, self.path, self.position = file, path, 0
        self.size = os.fstat(file.fileno()).st_size
        self._end = min(self.size, limit or self.size)

    def take(self, count: int) -> bytes:
        self.expect(count)
        self.position += count
        return self._file.read(count)

    def integer(self, size: int) -> int:
        """Unsigned and little-endian."""
        return int.from_bytes(self.take(size), "little")

    def count(self, size: int, least_bytes_each: int) -> int:
        """A number of items, which the rest of the file must have room for."""
        count = self.integer(size)
        self.expect(count * least_bytes_each)
        return count

    def skip_strings(self, count: int) -> None:
        """Each follows its length in 8 bytes. A vocabulary has so many that calls add up."""
        self.expect(8 * count)
        read, end = self._file.read, self._end
        for _ in range(count):
            length = int.from_bytes(read(8), "little")
            if self.position + 8 + length > end:
                self.expect(8 + length)
            self.position += 8 + length
            read(length)

    def since(self, start: int) -> bytes:
        self._file.seek(start)
        return self._file.read(self.position - start)

    def expect(self, count: int) -> None:
        if self.position + count <= self._end:
            return
        if self.position + count <= self.size:
            raise ValueError(f"{self.path} has a header beyond the limit of {self._end:,} bytes")
        raise ValueError(
            f"{self.path} is truncated, or has an oversized count: it needs {count:,} bytes "
            f"from byte {self.position:,}, and ends at {self.size:,}"
        )
