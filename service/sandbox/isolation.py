"""Puts a process out of reach of the server's secrets."""

import contextlib
import ctypes
import os
import signal
import struct
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

# From landlock(7), prctl(2) and capabilities(7).
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_NET_PORT = 2
_READ_FILE, _REFER = 1 << 2, 1 << 13
_CONNECT_TCP, _BIND_AND_CONNECT_TCP = 0b10, 0b11
_FIRST_WITH_REFER, _FIRST_WITH_TCP = 2, 4
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS = 1, 36, 38
_CAPABILITY_VERSION = 0x20080522
# DAC_OVERRIDE, DAC_READ_SEARCH and FOWNER: a server that runs as root may work in another user's folders.
_FILE_CAPABILITIES = 0b1110

_libc = ctypes.CDLL(None, use_errno=True)


def isolate(hidden: Collection[str], ports: Collection[int] = (), kept: int | None = None) -> None:
    """Restricts this process and hides these files. Call it before any other thread starts, or that one is exempt.

    It may still connect to `ports`, and keeps the descriptor `kept`.
    """
    for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        if descriptor > sys.stderr.fileno() and descriptor != kept:
            with contextlib.suppress(OSError):
                os.close(descriptor)
    if sys.platform != "linux":
        return
    _checked(end_with_parent())
    _checked(_prctl(_SET_NO_NEW_PRIVS, 1))
    _drop_capabilities()
    if (version := landlock_version()) > 0:
        _enter_landlock(version, {Path(file).resolve() for file in hidden if Path(file).is_file()}, ports)


def end_with_parent() -> int:
    """Has Linux kill this process when its parent ends. Returns a negative number if that is refused."""
    return _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL) if sys.platform == "linux" else 0


def adopt_orphans() -> None:
    """Has Linux make this process the parent of any descendant whose own parent ends."""
    if sys.platform == "linux":
        _prctl(_SET_CHILD_SUBREAPER, 1)


def can_block_tcp() -> bool:
    return sys.platform == "linux" and landlock_version() >= _FIRST_WITH_TCP


def landlock_version() -> int:
    """Returns the kernel's Landlock ABI version, which is negative if it has none."""
    return _syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)


def _drop_capabilities() -> None:
    """Drops all but the file capabilities, since with root's the process could read any other's memory."""
    header, sets = ctypes.create_string_buffer(struct.pack("=Ii", _CAPABILITY_VERSION, 0)), (ctypes.c_uint32 * 6)()
    _checked(_libc.capget(header, sets))
    sets[:] = [sets[0] & _FILE_CAPABILITIES, sets[1] & _FILE_CAPABILITIES, 0, 0, 0, 0]
    _checked(_libc.capset(header, sets))


def _enter_landlock(version: int, hidden: set[Path], ports: Collection[int]) -> None:
    """Hides the files and blocks TCP. Any ruleset also hides other processes' memory, variables and descriptors."""
    refer = _REFER if version >= _FIRST_WITH_REFER else 0
    # A cloud's metadata service gives credentials to whoever connects.
    handled = struct.pack("=QQ", _READ_FILE | refer, _BIND_AND_CONNECT_TCP if version >= _FIRST_WITH_TCP else 0)
    ruleset = _checked(_syscall(_CREATE_RULESET, handled, len(handled), 0))
    for path in _all_but(hidden, Path("/")):
        # It may be gone by now, or on a mount that this user cannot enter.
        with contextlib.suppress(OSError):
            rights = _READ_FILE | (refer if path.is_dir() and not path.is_symlink() else 0)
            descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            _syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
            os.close(descriptor)
    for port in ports if version >= _FIRST_WITH_TCP else ():
        _checked(_syscall(_ADD_RULE, ruleset, _NET_PORT, struct.pack("=QQ", _CONNECT_TCP, port), 0))
    _checked(_syscall(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _all_but(hidden: set[Path], path: Path) -> Iterator[Path]:
    """Yields paths that cover everything but the hidden files, since Landlock's rules can only allow."""
    if path in hidden:
        return
    if any(path in file.parents for file in hidden) and os.access(path, os.R_OK):
        for entry in path.iterdir():
            yield from _all_but(hidden, entry)
    else:
        yield path


def _prctl(option: int, value: int) -> int:
    return int(_libc.prctl(*map(ctypes.c_ulong, (option, value, 0, 0, 0))))


def _syscall(*arguments: int | bytes | None) -> int:
    return int(_libc.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), "the process could not be isolated")
    return result
