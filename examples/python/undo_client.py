"""A small client for the undo daemon. It needs only the standard library.

with Client("site/.undo/socket") as client, client.transaction():
    client.apply({"op": "put", "path": "motd", "data": b"hello"})
"""

from __future__ import annotations

import base64
import json
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


class Refused(Exception):
    """The daemon's answer was an error."""

    def __init__(self, error: dict[str, Any]) -> None:
        super().__init__(error["message"])
        self.kind: str = error["data"]["kind"]
        self.errno: str | None = error["data"].get("errno")
        self.index: int | None = error["data"].get("index")


def _encode(data: bytes) -> dict[str, str]:
    return {"base64": base64.b64encode(data).decode()}


def _decode(value: str | dict[str, str]) -> bytes:
    return value.encode() if isinstance(value, str) else base64.b64decode(value["base64"])


class Client:
    """One connection. Closing it rolls back its open transaction."""

    def __init__(self, path: str) -> None:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(path)
            self._stream = connection.makefile("rwb")

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()

    def call(self, method: str, **params: object) -> dict[str, Any]:
        """Calls any method. A parameter may hold `bytes` wherever the protocol takes bytes."""
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        self._stream.write(json.dumps(request, default=_encode).encode() + b"\n")
        self._stream.flush()
        line = self._stream.readline()
        if not line:
            raise ConnectionError(f"the daemon hung up during {method}")
        answer = json.loads(line)
        if "error" in answer:
            raise Refused(answer["error"])
        result: dict[str, Any] = answer["result"]
        return result

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commits at the end of the block, or rolls back if it raises."""
        try:
            self.call("begin")
            yield
        except BaseException:
            # A lost connection has rolled back already.
            with suppress(ConnectionError):
                self.call("rollback")
            raise
        self.call("commit")

    def apply(self, *ops: dict[str, object]) -> None:
        """Applies operations. Outside a transaction they are one by themselves."""
        self.call("apply", ops=ops)

    def read(self, path: str | bytes) -> bytes:
        """A whole file."""
        data = bytearray()
        while True:
            part = self.call("read", path=path, offset=len(data))
            data += _decode(part["data"])
            if part["eof"]:
                return bytes(data)

    def names(self, path: str | bytes = ".") -> Iterator[bytes]:
        """A directory's names, in byte order."""
        page = self.call("list", path=path)
        yield from map(_decode, page["names"])
        while page["more"]:
            page = self.call("list", path=path, after=page["names"][-1])
            yield from map(_decode, page["names"])
