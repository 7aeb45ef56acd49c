"""Listening TCP sockets."""

import errno
import os
import socket

from pipeline.errors import InputError


def bind_port(port: int, option: str = "--port", address: str = "127.0.0.1") -> socket.socket:
    """Return a socket that listens on `port`, or raise an InputError that names its command-line `option`."""
    try:
        return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        if error.errno in {errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT}:
            raise InputError(f"Cannot bind `--host {address}`: {reason}. Choose an address of this machine.") from None
        raise InputError(f"Cannot bind `{option} {port}`: {reason}. Choose another port.") from None
