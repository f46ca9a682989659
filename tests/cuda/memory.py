"""The interpreter's memories, which check every access."""

import ctypes
import mmap
import weakref

import numpy as np

from tests.cuda.instructions import PtxError

#: Fresh memory is filled with this byte, which makes no small number in any dtype.
POISON = 0xD5
_FILLED_UP_TO = 1 << 28


def _check_alignment(address, size):
    if (address % size).any():
        raise PtxError(f"misaligned access of {size} bytes at {address[address % size != 0][0]:#x}")


class GlobalMemory:
    """Device addresses are host addresses. Only those that were made `visible` may be touched."""

    _ORIGIN = 4096

    def __init__(self):
        self._ranges = {}
        self._bytes = np.frombuffer((ctypes.c_char * 2**47).from_address(self._ORIGIN), np.uint8)

    def allocate(self, size):
        """Bytes that are visible while the array lives. Large ones cost nothing until touched."""
        if size > _FILLED_UP_TO:
            no_reserve = 0x4000
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve
            pages = mmap.mmap(-1, size, flags)
            pages.madvise(mmap.MADV_NOHUGEPAGE)
            return self.make_visible(np.frombuffer(pages, np.uint8))
        padded = np.full(size + 512, POISON, np.uint8)
        start = -padded.ctypes.data % 256
        return self.make_visible(padded[start : start + size])

    def make_visible(self, array):
        self.add_range(array, array.ctypes.data, array.nbytes)
        return array

    def add_range(self, owner, start, size):
        if id(owner) not in self._ranges:
            weakref.finalize(owner, self._ranges.pop, id(owner))
        self._ranges[id(owner)] = start, start + size

    def snapshot(self):
        """Fixes what is visible, for the accesses that follow."""
        self._starts, stops = np.array(sorted([(0, 0), *self._ranges.copy().values()])).T
        self._stops = np.maximum.accumulate(stops)

    def check_bounds(self, address, size):
        outside = address + size > self._stops[np.searchsorted(self._starts, address, "right") - 1]
        if (outside := outside | (address < self._ORIGIN)).any():
            raise PtxError(f"out of bounds access of {size} bytes at {address[outside][0]:#x}")

    def locate(self, threads, address, size, dtype, access):
        """An array of `dtype`, and where in it each thread's `size` bytes start."""
        _check_alignment(address, size)
        self.check_bounds(address, size)
        return self._bytes.view(dtype), (address - self._ORIGIN) // dtype.itemsize


class SharedMemory:
    """The shared memory of some CTAs. It finds races by noting who touched each byte since the
    last barrier."""

    _NOBODY, _SEVERAL = -1, -2
    _CONFLICTS = {"ld": ("st", "atom"), "st": ("ld", "st", "atom"), "atom": ("ld", "st")}  # noqa: RUF012

    def __init__(self, ctas, threads, size):
        self._threads, self._size = threads, size
        shape = (ctas, -(-size // 16) * 16)
        self._bytes = np.zeros(shape, np.uint8)
        self._written = np.zeros(self._bytes.size, bool)
        self._touched = {kind: np.full(shape, self._NOBODY, np.int16) for kind in self._CONFLICTS}

    def pass_barrier(self, ctas):
        for touched in self._touched.values():
            touched[ctas] = self._NOBODY

    def locate(self, threads, address, size, dtype, access):
        _check_alignment(address, size)
        if ((address < 0) | (address + size > self._size)).any():
            raise PtxError(f"out of bounds access to {self._size} bytes of shared memory")
        cta, thread = np.divmod(threads, self._threads)
        start = cta * self._bytes.shape[1] + address
        places, thread = start[:, None] + np.arange(size), thread[:, None]
        own = self._touched[access].reshape(-1)
        before = own[places]
        own[places] = thread
        others = (own[places] != thread) | ((before != self._NOBODY) & (before != thread))
        own[places[others]] = self._SEVERAL
        for kind in self._CONFLICTS[access]:
            who = self._touched[kind].reshape(-1)[places]
            if ((who != self._NOBODY) & (who != thread)).any():
                raise PtxError(f"missing barrier between {kind} and {access} in shared memory")
        if access != "st" and not self._written[places].all():
            raise PtxError("read of shared memory that nobody wrote")
        self._written[places] = True
        return self._bytes.reshape(-1).view(dtype), start // dtype.itemsize


class LocalMemory:
    """The memory that each thread has to itself."""

    def __init__(self, threads, size):
        self._size, self._stride = size, -(-size // 16) * 16
        self._bytes = np.full(threads * self._stride, POISON, np.uint8)

    def locate(self, threads, address, size, dtype, access):
        _check_alignment(address, size)
        if ((address < 0) | (address + size > self._size)).any():
            raise PtxError(f"out of bounds access to {self._size} bytes of local memory")
        return self._bytes.view(dtype), (threads * self._stride + address) // dtype.itemsize
