"""Run a command in a network that has only loopback: `python tests/isolated.py COMMAND...`.

A cluster's ports ask for no login, and Google's client libraries look for a metadata server. In here nothing
can reach, or be reached from, outside. Needs Linux.
"""

import fcntl
import os
import socket
import struct
import sys

_INSIDE = "--inside"
_SET_FLAGS, _UP_AND_RUNNING = 0x8914, 0x41

if __name__ == "__main__":
    if sys.argv[1] != _INSIDE:
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        os.execvp("unshare", ["unshare", "--net", *as_root, sys.executable, __file__, _INSIDE, *sys.argv[1:]])
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP_AND_RUNNING))
    os.environ["LINUCB_ISOLATED"] = "1"
    os.execvp(sys.argv[2], sys.argv[2:])
