"""Runs a command where only 127.0.0.1 exists, for programs such as Ray that listen on every interface.

    support.run(*loopback.only(sys.executable, "job.py"), env=support.card_environment(**loopback.RAY_VARIABLES))

Whatever the command leaves running is killed when it ends.
"""

import ctypes
import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

RAY_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Otherwise Ray looks for the machine's outside address.
    "GLOO_SOCKET_IFNAME": "lo",
}

_NEW_USER, _NEW_NETWORK = 0x10000000, 0x40000000
_SET_INTERFACE_FLAGS, _UP_AND_RUNNING = 0x8914, 0x41
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


def only(*command):
    """The command line that runs `command` in a network namespace of its own."""
    return [sys.executable, "-S", __file__, *map(str, command)]


def _enter_namespace(libc):
    user, group = os.getuid(), os.getgid()
    if libc.unshare(_NEW_NETWORK if user == 0 else _NEW_USER | _NEW_NETWORK) != 0:
        sys.exit(f"This test needs a network namespace, which this machine refuses: {os.strerror(ctypes.get_errno())}")
    if user != 0:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP_AND_RUNNING))


def _children():
    for status in Path("/proc").glob("[0-9]*/stat"):
        try:
            parent = int(status.read_text().rpartition(")")[2].split()[1])
        except (OSError, IndexError):
            continue
        if parent == os.getpid():
            yield int(status.parent.name)


def _supervise(libc, command):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    libc.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)
    libc.prctl(_SET_CHILD_SUBREAPER, 1)  # Daemons that the command orphans become our children.
    try:
        return subprocess.call(command)
    finally:
        while children := list(_children()):
            for child in children:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


if __name__ == "__main__":
    c_library = ctypes.CDLL(None, use_errno=True)
    _enter_namespace(c_library)
    # A test's timeout ends this process with SIGKILL, so the cleaning up is left to a second one.
    if supervisor := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1]))
    sys.exit(_supervise(c_library, sys.argv[1:]))
