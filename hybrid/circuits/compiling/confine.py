"""A script for Linux that sets limits and then becomes a command: `python confine.py PARENT MAX_BYTES COMMAND...`.

`preexec_fn` could do the same, but may deadlock in a process with threads, as torch's is.
"""

import ctypes
import os
import resource
import signal
import sys

PR_SET_PDEATHSIG = 1


def confine(parent: int, max_bytes: int) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # never outlive the caller
    if os.getppid() != parent:
        sys.exit("the caller has ended")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    in_force = resource.getrlimit(resource.RLIMIT_AS)[0]
    if in_force == resource.RLIM_INFINITY or in_force > max_bytes:
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))


if __name__ == "__main__":
    confine(int(sys.argv[1]), int(sys.argv[2]))
    os.execv(sys.argv[3], sys.argv[3:])
