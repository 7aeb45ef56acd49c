"""Linux system calls that `os` lacks in some or all builds of Python."""

import ctypes
import os
import signal

_MFD_CLOEXEC, _PR_SET_PDEATHSIG = 1, 1
_libc = ctypes.CDLL(None, use_errno=True)


def create_memory_file(name: str) -> int:
    """Return the descriptor of an anonymous in-memory file, which leaves nothing behind after a kill."""
    if (descriptor := _libc.memfd_create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def set_parent_death_signal() -> None:
    """Make the kernel kill this process when the thread that forked it exits, even inside a long C call."""
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
