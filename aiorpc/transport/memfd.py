"""Anonymous shared files. They have no name in any file system, so a killed process leaves nothing."""

from __future__ import annotations

import ctypes
import mmap
import os
import stat
import sys

AVAILABLE = sys.platform == "linux"

# Some builds of Python lack these constants, and `os.memfd_create`, though the kernel has them.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_SEAL_SEAL, _SEAL_SHRINK, _SEAL_GROW = 1, 2, 4
_MADV_REMOVE, _MADV_DONTDUMP = 9, 16
_MAP_FIXED = 0x10

if AVAILABLE:
    import fcntl

    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Mapping:
    """A whole file in memory. Unlike `mmap.mmap`, it keeps no descriptor open."""

    address = 0

    def __init__(self, fd: int, size: int) -> None:
        self.size = size
        self.address = _checked(
            _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, 0)
        )
        self._unmap = _libc.munmap
        self._pid = os.getpid()
        _libc.madvise(self.address, size, _MADV_DONTDUMP)

    def __del__(self) -> None:
        if self.address:
            self._unmap(self.address, self.size)

    def remap(self, fd: int, offset: int, size: int, *, is_private: bool) -> None:
        """Maps a part of the same file anew, in one step. Writes to a private part stay in this process."""
        flags = _MAP_FIXED | (mmap.MAP_PRIVATE if is_private else mmap.MAP_SHARED)
        _checked(_libc.mmap(self.address + offset, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset))
        _libc.madvise(self.address + offset, size, _MADV_DONTDUMP)

    def drop_copies(self, offset: int, size: int) -> None:
        """Frees the pages of a private part that have been written to."""
        _libc.madvise(self.address + offset, size, mmap.MADV_DONTNEED)

    def discard(self, offset: int, size: int) -> None:
        """Gives the pages back to the system, in every process that maps them."""
        if size > 0 and os.getpid() == self._pid:
            _libc.madvise(self.address + offset, size, _MADV_REMOVE)


def empty(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def create(name: str, size: int) -> tuple[int, Mapping]:
    fd = empty(name)
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, _F_ADD_SEALS, _SEAL_SEAL | _SEAL_SHRINK | _SEAL_GROW)
        return fd, Mapping(fd, size)
    except BaseException:
        os.close(fd)
        raise


def open_offered(pid: int, fd: int, name: str) -> tuple[int, Mapping]:
    """Opens and maps another process's file, or raises `OSError`. The other process chose `pid` and `fd`."""
    # O_PATH does not open the file, so pointing us at a device or a pipe has no effect.
    handle = os.open(f"/proc/{pid}/fd/{fd}", os.O_PATH | os.O_CLOEXEC)
    try:
        status = os.fstat(handle)
        named = os.readlink(f"/proc/self/fd/{handle}") == f"/memfd:{name} (deleted)"
        if not (named and stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()):
            raise PermissionError("this is not the file that was agreed on")
        opened = os.open(f"/proc/self/fd/{handle}", os.O_RDWR | os.O_CLOEXEC)
    finally:
        os.close(handle)
    try:
        # If the file could shrink, reading a tensor could end in SIGBUS.
        if not fcntl.fcntl(opened, _F_GET_SEALS) & _SEAL_SHRINK:
            raise PermissionError("the file is not sealed")
        return opened, Mapping(opened, os.fstat(opened).st_size)
    except BaseException:
        os.close(opened)
        raise


def _checked(result: int) -> int:
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
