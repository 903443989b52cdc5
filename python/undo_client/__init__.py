"""A client for the undo daemon. It is one file, and needs only the standard library.

with Client.for_root("site") as client, client.transaction(label="greet"):
    client.put("motd", b"hello")
"""

from __future__ import annotations

import base64
import io
import json
import os
import random
import socket
import stat
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import IO, Any, Literal, TypeVar, Union, overload

__all__ = [
    "PROTOCOL",
    "AnyPath",
    "Change",
    "Client",
    "Conflict",
    "Entry",
    "OutcomeUnknown",
    "Refused",
    "Reverted",
    "RolledBack",
    "Side",
    "Stat",
    "VersionMismatch",
]

PROTOCOL = 3
"""The version of the protocol that this client is written for."""

AnyPath = Union[str, bytes, "os.PathLike[str]", "os.PathLike[bytes]"]
Side = Literal["before", "after"]
_T = TypeVar("_T")

_MAX_LINE = 64 << 20
# More data than this goes in parts, and more operations than this in several requests.
_PART = 4 << 20
_MAX_ADDRESS = 107
_READ_ATTEMPTS = 3
_TRANSACT_ATTEMPTS = 32
_RACES = ("deadlock", "conflict")
_METHOD_NOT_FOUND = -32601
_PATH_FIELDS = ("path", "from", "to", "target")
_DECISIONS = ("commit", "prepare", "commit_prepared", "rollback_prepared", "undo", "redo")
# Each of these would add to an upload that is under way, discard its parts, or change the transaction that it is for.
_NOT_WITHIN_UPLOAD = ("upload", "apply_upload", "begin", "commit", "prepare", "rollback", "rollback_to")


@dataclass(frozen=True)
class Stat:
    """An object's metadata."""

    type: Literal["file", "dir", "symlink", "other"]
    mode: int
    uid: int
    gid: int
    size: int
    ino: int
    nlink: int
    mtime_ns: int
    target: bytes | None
    xattrs: dict[bytes, bytes]


@dataclass(frozen=True)
class Change:
    """One changed path. `source` is where a renamed one came from."""

    path: bytes
    change: Literal["added", "removed", "modified", "renamed"]
    source: bytes | None = None


@dataclass(frozen=True)
class Conflict:
    """A path that is no longer as an entry of history left it."""

    path: bytes
    problem: str


@dataclass(frozen=True)
class RolledBack:
    """What a rollback did. If it is `deferred`, the directory itself is restored in the background."""

    deferred: bool
    records: int


@dataclass(frozen=True)
class Entry:
    """One transaction in history, with how many paths it changed and the space that it takes."""

    id: int
    time: datetime
    kind: Literal["committed", "rolled_back", "undo", "redo"]
    label: str
    undone: bool
    added: int
    modified: int
    renamed: int
    removed: int
    bytes: int
    pinned: bool = False


@dataclass(frozen=True)
class Reverted:
    """What an undo or a redo did, or would do."""

    entries: list[int]
    changes: list[Change]
    conflicts: list[Conflict]


class Refused(Exception):
    """The daemon's answer was an error. `index` says which operation failed, counting from 0."""

    def __init__(self, error: dict[str, Any]) -> None:
        super().__init__(error["message"])
        self.kind: str = error["data"]["kind"]
        self.errno: str | None = error["data"].get("errno")
        self.index: int | None = error["data"].get("index")
        self.conflicts: list[Conflict] = _conflicts(error["data"])

    def __reduce__(self) -> tuple[Any, ...]:
        # So that a worker process can raise it in its parent.
        return type(self), ({"message": str(self), "data": {"kind": self.kind, "errno": self.errno}},), self.__dict__


class VersionMismatch(Refused):
    """The daemon is of another version, and does not know what was asked of it."""


class _Missing(Refused, FileNotFoundError):  # type: ignore[misc]  # `errno` stays the name, as in any `Refused`.
    pass


class _Exists(Refused, FileExistsError):  # type: ignore[misc]
    pass


class OutcomeUnknown(ConnectionError):
    """The connection broke or timed out during a decision, which may have been made. Connect again, and look."""


def _encode(value: object) -> dict[str, str]:
    if isinstance(value, os.PathLike):
        value = os.fsencode(value)
    if not isinstance(value, (bytes, bytearray, memoryview)):
        raise TypeError(f"a {type(value).__name__} cannot be sent to the daemon")
    return {"base64": base64.b64encode(value).decode()}


def _decode(value: str | dict[str, str]) -> bytes:
    return value.encode() if isinstance(value, str) else base64.b64decode(value["base64"])


def _read_part(source: IO[bytes]) -> bytes:
    """The next bytes of an operation's data, which are none only at its end."""
    part: bytes | str | None = source.read(_PART)
    if part is None:
        raise BlockingIOError("the `read` of an operation's data gave None; it must wait for bytes, or give b''")
    return part.encode() if isinstance(part, str) else part


def _dump(fields: Mapping[str, object]) -> str:
    """JSON for an operation or for parameters. It leaves out what is `None`."""
    plain = {key: value for key, value in fields.items() if value is not None}
    for key in _PATH_FIELDS:
        # A name that is not UTF-8 comes from `os.listdir` with surrogates, which JSON cannot carry.
        if isinstance(path := plain.get(key), str) and not path.isascii():
            plain[key] = os.fsencode(path)
    data: Any = plain.get("data")
    if isinstance(data, os.PathLike):
        raise TypeError("`data` is a path; pass the file's bytes, or the open file")
    if hasattr(data, "read"):
        plain["data"] = b"".join(iter(lambda: _read_part(data), b""))
    if isinstance(mode := plain.get("mode"), int):
        # An `st_mode` has the file's type too.
        plain["mode"] = f"{stat.S_IMODE(mode) if 0 <= mode < 1 << 16 else mode:04o}"
    return json.dumps(plain, default=_encode)


def _conflicts(result: dict[str, Any]) -> list[Conflict]:
    return [Conflict(_decode(it["path"]), it["problem"]) for it in result.get("conflicts", ())]


def _change(change: dict[str, Any]) -> Change:
    return Change(_decode(change["path"]), change["change"], _decode(change["from"]) if "from" in change else None)


def _stream_of(op: Mapping[str, object]) -> IO[bytes] | None:
    """An operation's data, if that must be uploaded."""
    data: Any = op.get("data") if op.get("op") in ("create", "put", "write") else None
    if isinstance(data, (str, bytes, bytearray, memoryview)):
        data = data.encode() if isinstance(data, str) else data
        return io.BytesIO(data) if memoryview(data).nbytes > _PART else None
    return data if hasattr(data, "read") else None


class Client:
    """One connection, for one process and one thread at a time. Closing it rolls back its open transaction.

    Paths are relative to the root. A read shows the committed state and this connection's own changes. With `gid` it
    shows those of that prepared transaction, and with `entry` the state before or after that entry of history.
    """

    def __init__(self, path: AnyPath, *, timeout: float | None = None) -> None:
        """Connects to the socket at `path`. A call that waits `timeout` seconds closes the connection."""
        self._timeout = timeout
        self._path = os.fsencode(path if os.path.isabs(path) else os.path.join(os.getcwdb(), os.fsencode(path)))
        self._is_in_transaction = False
        self._is_reading_source = False
        self._has_lost_a_race = False
        self._pid = os.getpid()
        self._lock = threading.RLock()
        # Why an upload has failed the transaction. The daemon knows only that it was broken off.
        self._upload_failure: str | None = None
        with socket.socket(socket.AF_UNIX) as connection:
            if timeout is not None:
                connection.settimeout(timeout)
            # As it was given, since the directories above the current one may be shut.
            if len(os.fsencode(path)) <= _MAX_ADDRESS:
                connection.connect(os.fsencode(path))
            else:
                handle = os.open(path, os.O_PATH)
                try:
                    connection.connect(f"/proc/self/fd/{handle}")
                finally:
                    os.close(handle)
            # The stream keeps the socket open.
            self._socket, self._stream = connection, connection.makefile("rwb")

    @classmethod
    def for_root(cls, root: AnyPath, *, timeout: float | None = None) -> Client:
        """Connects to the daemon of `root`, wherever that listens."""
        try:
            return cls(os.path.join(os.fsencode(root), b".undo/daemon"), timeout=timeout)
        except (FileNotFoundError, ConnectionRefusedError) as error:
            above = [it for it in Path(os.fsdecode(root)).absolute().parents if os.path.lexists(it / ".undo/daemon")]
            remedy = f"it lies within the root {str(above[0])!r}" if above else "run `undo-bin daemon`"
            raise ConnectionRefusedError(f"no daemon serves {os.fsdecode(root)!r}; {remedy}") from error

    def close(self) -> None:
        """Closes the connection. In a forked process it closes only that one's copy."""
        self._is_in_transaction = False
        if os.getpid() == self._pid:
            # A forked process has a copy of the socket, which would keep the transaction open.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        # What is left to send is part of a call that has failed.
        with suppress(OSError):
            self._stream.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, method: str, **params: object) -> dict[str, Any]:
        """Calls any method. A parameter may hold `bytes` or a path wherever the protocol takes bytes."""
        return self._call(method, _dump(params))

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if os.getpid() != self._pid:
            raise RuntimeError(f"this client belongs to process {self._pid}; after a fork, connect again")
        if not self._lock.acquire(blocking=False):
            raise RuntimeError("another thread is using this client; give each thread its own")
        try:
            yield
        finally:
            self._lock.release()

    def _refuse_within_upload(self, method: str) -> None:
        if self._is_reading_source and method in _NOT_WITHIN_UPLOAD:
            raise RuntimeError(f"the `read` of this client's upload cannot call {method} on it; use another client")

    def _call(self, method: str, params: str) -> dict[str, Any]:
        with self._alone():
            self._refuse_within_upload(method)
            answer = self._exchange(method, params)
        if self._upload_failure and answer.get("error", {}).get("data", {}).get("kind") == "transaction_failed":
            answer["error"]["message"] = f"the transaction has failed and must be rolled back: {self._upload_failure}"
        if method in ("begin", "commit", "rollback", "rollback_to"):
            self._upload_failure = None
        if method in ("commit", "rollback") or method == "prepare" and "error" not in answer:
            self._is_in_transaction = False
        elif method == "begin":
            # One that has failed needs a rollback too.
            self._is_in_transaction = True
        if "error" in answer:
            refusal = self._refusal(answer["error"])
            self._has_lost_a_race |= refusal.kind in _RACES
            raise refusal
        result: dict[str, Any] = answer["result"]
        return result

    def _exchange(self, method: str, params: str) -> dict[str, Any]:
        request = f'{{"jsonrpc": "2.0", "id": 1, "method": {json.dumps(method)}, "params": {params}}}\n'.encode()
        if len(request) > _MAX_LINE:
            raise ValueError(f"a call of {method} is over the limit of 64 MiB; `apply` and `put` take any size")
        if self._stream.closed:
            raise ConnectionError("the connection is closed")
        decides = method in _DECISIONS or method in ("apply", "apply_upload") and not self._is_in_transaction
        try:
            # A daemon that refuses a connection says why, and hangs up without reading.
            with suppress(BrokenPipeError):
                self._stream.write(request)
                self._stream.flush()
            line = self._stream.readline()
            if not line.endswith(b"\n"):
                raise ConnectionError(f"the daemon hung up during {method}")
            answer: dict[str, Any] = json.loads(line)
        except BaseException as error:
            # After a Ctrl-C, say, the next call would get this one's answer.
            self.close()
            # A timeout comes as an `OSError` from the socket, or as whatever a signal's handler raises.
            if decides and isinstance(error, Exception):
                raise OutcomeUnknown(f"{method} got no answer, and may have taken effect: {error!r}") from error
            raise
        return answer

    def _refusal(self, error: dict[str, Any]) -> Refused:
        if error["code"] == _METHOD_NOT_FOUND or any(
            f"unknown {it} `" in error["message"] for it in ("field", "variant")
        ):
            # The error may have failed this connection's transaction, so another one asks.
            with suppress(OSError, KeyError), Client(self._path, timeout=self._timeout) as other:
                protocol = other._exchange("root", "{}")["result"].get("protocol", 1)
                if protocol < PROTOCOL:
                    versions = (
                        f"the daemon speaks protocol {protocol} and this client {PROTOCOL}; upgrade and restart it"
                    )
                    return VersionMismatch({**error, "message": f"{versions}: {error['message']}"})
        return {"ENOENT": _Missing, "EEXIST": _Exists}.get(error["data"].get("errno"), Refused)(error)

    @contextmanager
    def transaction(
        self,
        *,
        label: str | None = None,
        wait: bool = False,
        lock_timeout: float | None = None,
        instant_abort_threshold: int | None = None,
    ) -> Iterator[None]:
        """Commits at the end of the block, or rolls back if it raises, unless the block has ended the transaction.

        With a `label` it is kept in history. With `wait`, the directory itself is restored before the exception goes
        on. `lock_timeout` is in seconds.
        """
        millis = None if lock_timeout is None else round(lock_timeout * 1000)
        # Within another, `begin` is refused and fails that one. Its own block must end it, or the rest would commit.
        is_nested = self._is_in_transaction
        try:
            self.call("begin", label=label, lock_timeout_ms=millis, instant_abort_threshold=instant_abort_threshold)
            yield
        except BaseException:
            # A lost connection has rolled back already.
            with suppress(ConnectionError):
                if self._is_in_transaction and not is_nested:
                    self.rollback(wait=wait)
            raise
        # If the block has swallowed the loss of the connection, this says so.
        if self._is_in_transaction or self._stream.closed:
            self.call("commit")

    def transact(self, work: Callable[[], _T], *, label: str | None = None, lock_timeout: float | None = None) -> _T:
        """Calls `work` in a transaction, and returns its result. After a deadlock or a conflict it calls it again.

        That happens up to 32 times in all, so `work` should have no other effects.
        """
        attempts = 1
        while True:
            self._has_lost_a_race = False
            try:
                with self.transaction(label=label, lock_timeout=lock_timeout):
                    return work()
            except Exception as error:
                # `work` may have caught the refusal, or raised another error in its place.
                has_lost = self._has_lost_a_race or isinstance(error, Refused) and error.kind in _RACES
                if not has_lost or self._stream.closed or attempts == _TRANSACT_ATTEMPTS:
                    raise
            # Rivals that start again at the same moment would meet again.
            time.sleep(random.SystemRandom().uniform(0, min(0.1, 0.00025 * 2**attempts)))
            attempts += 1

    def rollback(self, *, wait: bool = False) -> RolledBack:
        """Rolls the open transaction back. With `wait`, the directory itself is restored on return."""
        result = self.call("rollback", wait=wait)
        return RolledBack(result["deferred"], result["records"])

    @contextmanager
    def savepoint(self, name: str = "savepoint") -> Iterator[None]:
        """Undoes the block's changes if it raises. The transaction can then go on."""
        self.call("savepoint", name=name)
        try:
            yield
        except BaseException:
            if self._is_in_transaction:
                self.call("rollback_to", name=name)
            raise
        finally:
            if self._is_in_transaction:
                self.call("release", name=name)

    def prepare(self, gid: str) -> None:
        """Ends the open transaction with its decision left open, through any crash, under the name `gid`."""
        self.call("prepare", gid=gid)

    def commit_prepared(self, gid: str) -> None:
        """Commits a prepared transaction."""
        self.call("commit_prepared", gid=gid)

    def rollback_prepared(self, gid: str, *, wait: bool = False, keep_mtimes: bool | None = None) -> RolledBack:
        """Rolls a prepared transaction back. With `wait`, the directory itself is restored on return.

        With `keep_mtimes=False`, a small file whose bytes change gets the present time, so that builds notice.
        """
        result = self.call("rollback_prepared", gid=gid, wait=wait, keep_mtimes=keep_mtimes)
        return RolledBack(result["deferred"], result["records"])

    def prepared(self) -> list[str]:
        """The names of the transactions that await a decision."""
        return [txn["gid"] for txn in self.call("status")["prepared"]]

    def drain(self) -> None:
        """Waits until every rollback has reached the directory itself."""
        self.call("drain")

    def apply(self, *ops: Mapping[str, object]) -> None:
        """Applies any number of operations. Outside a transaction they are one by themselves.

        The `data` of a `create`, `put` or `write` may be of any size, or a binary file. A `mode` may be an `int`.
        """
        # Each request's first operation, and its operations as JSON with the stream to upload for them, if any.
        requests: list[tuple[int, list[str], IO[bytes] | None]] = []
        room = 0
        for index, op in enumerate(ops):
            if not isinstance(op, Mapping):
                raise TypeError(f"an operation is a dict, not a {type(op).__name__}; for a list, use apply(*ops)")
            stream = _stream_of(op)
            text = _dump(op if stream is None else {**op, "data": ""})
            if stream is not None or len(text) > room:
                requests.append((index, [], stream))
                room = _PART if stream is None else 0
            requests[-1][1].append(text)
            room -= len(text)
        with self._alone(), nullcontext() if self._is_in_transaction or len(requests) == 1 else self.transaction():
            for first, texts, stream in requests:
                try:
                    if stream is None:
                        self._call("apply", f'{{"ops": [{",".join(texts)}]}}')
                    else:
                        self._upload(stream)
                        self._call("apply_upload", f'{{"op": {texts[0]}}}')
                except Refused as refusal:
                    refusal.index = None if refusal.index is None else first + refusal.index
                    raise

    def _upload(self, stream: IO[bytes]) -> None:
        def next_part() -> bytes:
            self._is_reading_source = True
            try:
                return _read_part(stream)
            finally:
                self._is_reading_source = False

        self._refuse_within_upload("upload")
        try:
            self.call("upload", data=b"")
            while part := next_part():
                self.call("upload", data=part)
        except BaseException as error:
            if self._is_in_transaction and not isinstance(error, Refused):
                self._upload_failure = f"an operation's data could not be read: {error!r}"
            # A refused request discards the parts so far, and fails the transaction as any failed change does.
            with suppress(Refused, ConnectionError):
                self._call("apply_upload", '{"op": {"op": "put"}}')
            raise

    def put(self, path: AnyPath, data: str | bytes | IO[bytes], *, mode: int | None = None) -> None:
        """Creates or replaces a file."""
        self.apply({"op": "put", "path": path, "data": data, "mode": mode})

    def create(self, path: AnyPath, data: str | bytes | IO[bytes] = b"", *, mode: int | None = None) -> None:
        """Makes a file, and fails if the name exists."""
        self.apply({"op": "create", "path": path, "data": data, "mode": mode})

    def write(self, path: AnyPath, data: str | bytes | IO[bytes], offset: int) -> None:
        """Writes in place, at `offset`."""
        self.apply({"op": "write", "path": path, "data": data, "offset": offset})

    def append(self, path: AnyPath, data: str | bytes | IO[bytes]) -> None:
        """Writes at the end of a file that exists."""
        self.apply({"op": "write", "path": path, "data": data})

    def truncate(self, path: AnyPath, length: int) -> None:
        """Sets a file's length."""
        self.apply({"op": "truncate", "path": path, "length": length})

    def chmod(self, path: AnyPath, mode: int) -> None:
        """Sets the permission bits."""
        self.apply({"op": "chmod", "path": path, "mode": mode})

    def chown(self, path: AnyPath, uid: int | None = None, gid: int | None = None) -> None:
        """Sets the owner, the group, or both."""
        self.apply({"op": "chown", "path": path, "uid": uid, "gid": gid})

    def set_mtime(self, path: AnyPath, *, ns: int) -> None:
        """Sets the time of last modification, in nanoseconds since 1970."""
        self.apply({"op": "set_mtime", "path": path, "mtime": {"sec": ns // 10**9, "nsec": ns % 10**9}})

    def setxattr(self, path: AnyPath, name: str | bytes, data: str | bytes) -> None:
        """Sets an extended attribute."""
        self.apply({"op": "setxattr", "path": path, "name": os.fsencode(name), "data": data})

    def removexattr(self, path: AnyPath, name: str | bytes) -> None:
        """Removes an extended attribute."""
        self.apply({"op": "removexattr", "path": path, "name": os.fsencode(name)})

    def mkdir(self, path: AnyPath, *, mode: int | None = None, parents: bool = False) -> None:
        """Makes a directory. With `parents` it works as `mkdir -p` does."""
        self.apply({"op": "mkdir", "path": path, "mode": mode, "parents": parents})

    def symlink(self, target: AnyPath, path: AnyPath) -> None:
        """Makes `path` a symlink to `target`. The order is that of `os.symlink`."""
        self.apply({"op": "symlink", "path": path, "target": target})

    def link(self, source: AnyPath, to: AnyPath) -> None:
        """Makes a hard link."""
        self.apply({"op": "link", "from": source, "to": to})

    def rename(self, source: AnyPath, to: AnyPath) -> None:
        """Renames, replacing what `to` holds."""
        self.apply({"op": "rename", "from": source, "to": to})

    def unlink(self, path: AnyPath) -> None:
        """Removes anything but a directory."""
        self.apply({"op": "unlink", "path": path})

    def rmdir(self, path: AnyPath) -> None:
        """Removes an empty directory."""
        self.apply({"op": "rmdir", "path": path})

    def remove_tree(self, path: AnyPath) -> None:
        """Removes anything, with all that it holds."""
        self.apply({"op": "remove_tree", "path": path})

    def lock(self, path: AnyPath) -> None:
        """Holds a name, and what is there, against other writers until the transaction ends."""
        self.apply({"op": "lock", "path": path})

    def expect(self, path: AnyPath, data: str | bytes | None) -> None:
        """Locks, and fails unless the file holds `data`, or, for `None`, unless the name is free."""
        self.apply({"op": "expect", "path": path, **({"absent": True} if data is None else {"data": data})})

    def copy(self, source: AnyPath, to: AnyPath) -> None:
        """Puts a copy of a regular file at `to`, with its permission bits. The bytes pass through memory."""
        self.put(to, self.read(source), mode=self.stat(source).mode & 0o777)

    @contextmanager
    def open(
        self, path: AnyPath, mode: str = "r", *, encoding: str = "utf-8", newline: str | None = None
    ) -> Iterator[IO[Any]]:
        """A file for a `with` block. The mode is `r`, `w`, `x`, `a` or `r+`, with `b` for bytes.

        What the block writes is applied at its end, as one change, and not at all if it raises. Outside a
        transaction, `a` and `r+` make one of the block, so other changes in it end with the file's.
        """
        access = mode.replace("b" if "b" in mode else "t", "", 1)
        if access not in ("r", "w", "x", "a", "r+"):
            raise ValueError(f"the mode {mode!r} is not one of r, w, x, a and r+, with or without b")
        # These two read before they write, and nobody may come in between.
        needs_lock = access in ("a", "r+")
        with self.transaction() if needs_lock and not self._is_in_transaction else nullcontext():
            if needs_lock:
                self.lock(path)
            if access == "r":
                raw: IO[bytes] = io.BufferedReader(io.BytesIO(self.read(path)))
            else:
                raw = tempfile.TemporaryFile()
            with raw:
                old = self.read(path) if access == "r+" else None
                appends = access == "a" and self.exists(path)
                # Past the start of a file, an encoding such as UTF-16 writes no byte order mark.
                start = self.stat(path).size if appends else 0
                if access != "r":
                    raw.write(old or b"")
                    raw.seek(start)
                file: IO[Any] = raw if "b" in mode else io.TextIOWrapper(raw, encoding, newline=newline)
                if access == "r":
                    yield file
                    return
                # The block may close its file, so the bytes are read through a second descriptor.
                with os.fdopen(os.dup(raw.fileno()), "rb") as written:
                    with file:
                        yield file
                    written.seek(start)
                    if appends:
                        self.append(path, written)
                    elif old is None:
                        (self.create if access == "x" else self.put)(path, written)
                    elif (new := written.read()) != old:
                        self.put(path, new)

    def exists(self, path: AnyPath, *, gid: str | None = None) -> bool:
        """Whether anything is at `path`. A symlink counts, wherever it points."""
        try:
            self.stat(path, gid=gid)
        except Refused as refusal:
            if refusal.errno not in ("ENOENT", "ENOTDIR"):
                raise
            return False
        return True

    def read_all(self, *paths: AnyPath, gid: str | None = None) -> list[bytes | None]:
        """Several whole files as of one moment, of up to 16 MiB in all. One that does not exist gives `None`."""
        files = self.call("read_all", paths=[os.fsencode(path) for path in paths], gid=gid)["files"]
        return [None if file is None else _decode(file) for file in files]

    def read(
        self, path: AnyPath, *, gid: str | None = None, entry: int | None = None, side: Side | None = None
    ) -> bytes:
        """A whole file. Past 16 MiB it takes several calls, and starts again if the file changes meanwhile."""
        for _ in range(_READ_ATTEMPTS):
            data, files = bytearray(), set[object]()
            while len(files) < 2:
                part = self.call("read", path=path, offset=len(data), gid=gid, entry=entry, side=side)
                data += _decode(part["data"])
                files.add(part.get("file"))
                if part["eof"] and len(files) == 1:
                    return bytes(data)
        message = (
            f"{os.fsdecode(path)!r} keeps being replaced or written to while it is read; lock it in a transaction first"
        )
        raise Refused({"message": message, "data": {"kind": "conflict"}})

    def stat(
        self, path: AnyPath, *, gid: str | None = None, entry: int | None = None, side: Side | None = None
    ) -> Stat:
        """An object's metadata. A symlink is not followed."""
        it = self.call("stat", path=path, gid=gid, entry=entry, side=side)
        return Stat(
            type=it["type"],
            mode=int(it["mode"], 8),
            uid=it["uid"],
            gid=it["gid"],
            size=it["size"],
            ino=int(it["ino"]),
            nlink=it["nlink"],
            mtime_ns=it["mtime"]["sec"] * 10**9 + it["mtime"]["nsec"],
            target=_decode(it["target"]) if "target" in it else None,
            xattrs={_decode(xattr["name"]): _decode(xattr["data"]) for xattr in it["xattrs"]},
        )

    @overload
    def names(
        self,
        path: str | os.PathLike[str] = ".",
        *,
        gid: str | None = None,
        entry: int | None = None,
        side: Side | None = None,
    ) -> Iterator[str]: ...

    @overload
    def names(
        self,
        path: bytes | os.PathLike[bytes],
        *,
        gid: str | None = None,
        entry: int | None = None,
        side: Side | None = None,
    ) -> Iterator[bytes]: ...

    def names(
        self, path: AnyPath = ".", *, gid: str | None = None, entry: int | None = None, side: Side | None = None
    ) -> Iterator[str | bytes]:
        """A directory's names, in byte order. As in `os.listdir`, they are `bytes` only if `path` is."""
        as_given: Callable[[bytes], str | bytes] = bytes if isinstance(os.fspath(path), bytes) else os.fsdecode
        page: dict[str, Any] = {"names": [None], "more": True}
        while page["more"]:
            page = self.call("list", path=path, after=page["names"][-1], gid=gid, entry=entry, side=side)
            yield from (as_given(_decode(name)) for name in page["names"])

    def diff(self, *, gid: str | None = None, entry: int | None = None, since: int | None = None) -> Iterator[Change]:
        """The changes, by path, of the open transaction, a prepared one, or the entries from `since` to `entry`."""
        page: dict[str, Any] = {"changes": [{"path": None}], "more": True}
        while page["more"]:
            page = self.call("diff", after=page["changes"][-1]["path"], gid=gid, entry=entry, since=since)
            yield from map(_change, page["changes"])

    def history(self, *paths: AnyPath, limit: int | None = None) -> list[Entry]:
        """The entries of history, newest first. With `paths`, those that changed one of them."""
        names = ("id", "kind", "label", "undone", "added", "modified", "renamed", "removed", "bytes", "pinned")
        return [
            Entry(time=datetime.fromtimestamp(it["time"], timezone.utc), **{name: it[name] for name in names})
            for it in self.call("history", paths=[os.fsencode(path) for path in paths], limit=limit)["entries"]
        ]

    def undo(
        self,
        entry: int | None = None,
        *,
        since: int | None = None,
        paths: Iterable[AnyPath] | None = None,
        exclude: Iterable[str] = (),
        merge: bool = False,
        force: bool = False,
        dry_run: bool = False,
        keep_mtimes: bool = False,
    ) -> Reverted:
        """Takes back an entry, by default the newest in effect, or all from `since` on. `paths` chooses a part.

        Unless `force` is set, a path that has changed since raises `Refused` with its `conflicts`.
        """
        flags = {"merge": merge, "force": force, "dry_run": dry_run, "keep_mtimes": keep_mtimes}
        return self._revert("undo", paths, exclude, id=entry, since=since, **flags)

    def redo(
        self,
        entry: int | None = None,
        *,
        paths: Iterable[AnyPath] | None = None,
        exclude: Iterable[str] = (),
        merge: bool = False,
        force: bool = False,
        dry_run: bool = False,
        keep_mtimes: bool = False,
    ) -> Reverted:
        """Brings back what an undo or a rollback took away, by default the newest."""
        flags = {"merge": merge, "force": force, "dry_run": dry_run, "keep_mtimes": keep_mtimes}
        return self._revert("redo", paths, exclude, id=entry, **flags)

    def _revert(
        self, method: str, paths: Iterable[AnyPath] | None, exclude: Iterable[str], **params: object
    ) -> Reverted:
        # A string is an iterable of its letters, and to the daemon no paths mean all of them.
        chosen = [paths] if isinstance(paths, (str, bytes, os.PathLike)) else list(paths or ())
        if paths is not None and not chosen:
            raise ValueError("`paths` is empty; pass None for the whole entry")
        patterns = [exclude] if isinstance(exclude, str) else list(exclude)
        result = self.call(method, paths=[os.fsencode(path) for path in chosen], exclude=patterns, **params)
        return Reverted(result["entries"], [_change(it) for it in result["changes"]], _conflicts(result))

    def pin(self, *entries: int) -> None:
        """Keeps entries of history until they are unpinned or forgotten."""
        self.call("pin", ids=entries)

    def unpin(self, *entries: int) -> None:
        """Lets entries of history expire again."""
        self.call("unpin", ids=entries)

    def forget(self, *entries: int) -> None:
        """Deletes entries of history, and frees their space."""
        if entries:
            self.call("forget", ids=entries)
