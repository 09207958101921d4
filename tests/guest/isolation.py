"""Runs a test in a child process, where it may change limits, mounts and modes, and where a crash only fails it."""

import ctypes
import faulthandler
import functools
import os
import resource
import signal
import sys
import traceback
import warnings
from pathlib import Path

import pytest

LIBC = ctypes.CDLL(None, use_errno=True)
SKIPPED = 77

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these tests use Linux's interfaces")


def status(key):
    """A figure of this process, in bytes."""
    return int(Path("/proc/self/status").read_text().partition(key + ":")[2].split()[0]) << 10


def cap_memory(more):
    resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + more, resource.RLIM_INFINITY))


def cap_time(seconds):
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))


def start_child(work):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child:
        return child
    code = 1
    try:
        # Work that misses a request to stop would take hours. Work that deadlocks uses no time at all.
        cap_time(60)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(400)
        work()
        code = 0
    except pytest.skip.Exception:
        code = SKIPPED
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(code)


def finish(child):
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code == SKIPPED:
        pytest.skip("this system does not let the test set up what it needs")
    assert code == 0, f"the child died of {signal.Signals(-code).name}" if code < 0 else "the child failed"


def isolated(test):
    """The test gets a minute of processor time, and 4 GiB of addresses more than it starts with."""

    @functools.wraps(test)
    def in_a_child(*arguments, **fixtures):
        def capped():
            faulthandler.enable(sys.__stderr__)
            cap_memory(4 << 30)
            test(*arguments, **fixtures)

        finish(start_child(capped))

    return in_a_child


def private_mounts():
    """From now on, no other process sees what this one mounts."""
    new_users, new_mounts, private_throughout = 0x1000_0000, 0x2_0000, 0x4_4000
    user, group = os.getuid(), os.getgid()
    if LIBC.unshare(new_users | new_mounts):
        pytest.skip()
    for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
        Path("/proc/self", name).write_text(text)
    mount("none", "/", flags=private_throughout)


def mount(source, target, flags=0, options=""):
    if LIBC.mount(os.fsencode(source), os.fsencode(target), b"tmpfs", ctypes.c_ulong(flags), options.encode()):
        pytest.skip()


def pretend_groups(folder, membership, files):
    """Shows this process made-up control groups in the place of its own."""
    bind = 0x1000
    for name, text in files.items():
        (folder / "groups" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "groups" / name).write_text(text)
    (folder / "membership").write_text(membership)
    private_mounts()
    mount(folder / "groups", "/sys/fs/cgroup", bind)
    mount(folder / "membership", f"/proc/{os.getpid()}/cgroup", bind)


def workers():
    """The folders in /proc of the pool's threads. A thread that has not named itself yet is missed."""
    tasks = Path("/proc/self/task").iterdir()
    return [task for task in tasks if (task / "comm").read_text().strip().removeprefix("corten-").isdigit()]
