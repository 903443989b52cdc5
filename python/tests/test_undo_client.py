"""Tests the client against a real daemon: the program that UNDO_BIN names, or `undo-bin`."""

import io
import json
import os
import pickle
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import unittest
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

from undo_client import Change, Client, OutcomeUnknown, Refused, VersionMismatch


class ClientTest(unittest.TestCase):
    def setUp(self) -> None:
        # The socket's path is too long for an address.
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()), "r" * 120)
        command = [os.environ.get("UNDO_BIN", "undo-bin"), "daemon", "--root", str(self.root), "--metrics", "off"]
        self.daemon = self.enterContext(subprocess.Popen([*command, "--workers", "0"], stderr=subprocess.PIPE))
        self.addCleanup(self.daemon.kill)
        next(line for line in self.daemon.stderr or () if b" ready " in line)
        self.client = self.enterContext(Client.for_root(self.root))

    def test_each_operation_is_a_method(self) -> None:
        c = self.client
        with c.transaction():
            c.mkdir("a/b", parents=True)
            c.create("a/f", "hello", mode=0o600)
            c.write("a/f", "J", 0)
            c.append("a/f", " world")
            c.truncate("a/f", 7)
            c.chmod("a/f", 0o640)
            c.chown("a/f", gid=os.getegid())
            c.setxattr("a/f", "user.kept", "1")
            c.setxattr("a/f", "user.gone", "2")
            c.removexattr("a/f", "user.gone")
            c.set_mtime("a/f", ns=1_500_000_000)
            c.link("a/f", "hard")
            c.symlink("hard", "soft")
            c.copy("hard", "copy")
            c.rename("copy", "moved")
            c.lock("moved")
            c.expect("moved", "Jello w")
            c.expect("copy", None)
            c.rmdir("a/b")
            c.unlink("a/f")
            c.remove_tree("a")
        self.assertEqual(list(c.names()), ["hard", "moved", "soft"])
        self.assertEqual(c.read_all("hard", "a/f", "moved"), [b"Jello w", None, b"Jello w"])
        hard = c.stat("hard")
        self.assertEqual((hard.mtime_ns, hard.xattrs), (1_500_000_000, {b"user.kept": b"1"}))
        self.assertEqual((c.stat("moved").mode, c.stat("soft").target), (0o640, b"hard"))
        self.assertEqual([c.exists(path) for path in ("soft", "a", "hard/x")], [True, False, False])

    def test_an_open_file_is_written_when_its_block_ends_well(self) -> None:
        for mode, text in [("a", "é"), ("a", "b\n"), ("r+", "ab")]:
            with self.client.open("f", mode) as file:
                file.write(text)
        with self.assertRaises(KeyError), self.client.open("f", "w") as file:
            file.write("half")
            raise KeyError
        with self.assertRaises(FileExistsError), self.client.open("f", "xb") as file:
            file.write(b"again")
        with self.client.open("g", "wb") as file, io.TextIOWrapper(file) as closing:
            closing.write("closed early")
        with self.client.open("f") as file:
            self.assertEqual((list(file), self.client.read("g")), (["abb\n"], b"closed early"))
            self.assertRaises(io.UnsupportedOperation, file.write, "lost")

    def test_a_missing_file_is_a_file_not_found_error_too(self) -> None:
        with self.assertRaises(FileNotFoundError) as caught:
            self.client.read("missing")
        error = pickle.loads(pickle.dumps(caught.exception))
        self.assertIsInstance(error, Refused)
        self.assertEqual((error.errno, str(error)), ("ENOENT", str(caught.exception)))
        self.assertIn("missing", str(error))

    def test_transact_calls_the_loser_of_a_deadlock_again(self) -> None:
        self.client.apply(*({"op": "put", "path": name, "data": ""} for name in "ab"))
        both_have_one = threading.Barrier(2)
        attempts: list[str] = []

        def append(names: str) -> str:
            def work() -> str:
                client.append(names[0], "x")
                attempts.append(names)
                if attempts.count(names) == 1:
                    both_have_one.wait()
                client.append(names[1], "x")
                return names

            with Client.for_root(self.root) as client:
                return client.transact(work)

        with ThreadPoolExecutor() as pool:
            self.assertEqual(list(pool.map(append, ["ab", "ba"])), ["ab", "ba"])
        self.assertEqual((self.client.read_all("a", "b"), len(attempts) > 2), ([b"xx", b"xx"], True))

    def test_a_call_gives_up_after_its_timeout(self) -> None:
        with self.client.transaction(), Client.for_root(self.root, timeout=0.5) as other:
            self.client.lock("f")
            with self.assertRaises(socket.timeout), other.transaction():
                other.put("f", "late")
        self.assertFalse(self.client.exists("f"))

    def test_any_bytes_come_back(self) -> None:
        data = bytes(range(256)) * 70_000
        with self.client.transaction():
            self.client.apply({"op": "put", "path": b"\xff", "data": data})
        self.assertEqual(list(self.client.names(b".")), [b"\xff"])
        self.assertTrue(self.client.read(b"\xff") == data)

    def test_a_failure_rolls_back(self) -> None:
        with self.assertRaises(Refused) as caught, self.client.transaction():
            self.client.apply({"op": "mkdir", "path": "d"}, {"op": "unlink", "path": "missing"})
        self.assertEqual((caught.exception.kind, caught.exception.errno, caught.exception.index), ("io", "ENOENT", 1))
        self.assertEqual(list(self.client.names(b".")), [])

    def test_the_single_file_works_without_the_package(self) -> None:
        script = """if True:
            from undo_client import Client, Refused, __file__ as source
            with Client(".undo/socket") as client, client.transaction():
                client.apply({"op": "put", "path": "motd", "data": source})
        """
        examples = Path(__file__).resolve().parents[2] / "examples/python"
        subprocess.run([sys.executable, "-BS", "-c", script], cwd=self.root, env={"PYTHONPATH": examples}, check=True)
        self.assertEqual(self.client.read("motd"), bytes(examples / "undo_client.py"))

    def test_a_relative_path_needs_no_way_from_the_top(self) -> None:
        script = """if True:
            import os, undo_client
            os.chmod("..", 0)
            try:
                undo_client.Client(".undo/socket").put("f", "")
            finally:
                os.chmod("..", 0o700)
        """
        unprivileged = ["setpriv", "--bounding-set=-all"] if os.geteuid() == 0 else []
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        subprocess.run([*unprivileged, sys.executable, "-Bc", script], cwd=self.root, env=environment, check=True)
        self.assertEqual(list(self.client.names(b".")), [b"f"])

    def test_a_refusal_can_be_sent_to_another_process(self) -> None:
        with self.assertRaises(Refused) as caught:
            self.client.read("missing")
        copy = pickle.loads(pickle.dumps(caught.exception))
        self.assertEqual((str(copy), vars(copy)), (str(caught.exception), vars(caught.exception)))

    def test_the_manuals_example_runs(self) -> None:
        page = Path(os.environ.get("UNDO_MANUAL", Path(__file__).resolve().parents[2]), "docs/python.md").read_text()
        exec(page.split("```python")[1].split("```")[0].replace('"site"', repr(str(self.root))), {})
        self.assertEqual([entry.kind for entry in self.client.history()], ["undo", "committed"])

    def test_a_block_may_prepare_or_roll_back(self) -> None:
        for gid, prepare in (("a", self.client.prepare), ("b", lambda gid: self.client.call("prepare", gid=gid))):
            with self.client.transaction():
                self.client.put(gid, "held")
                prepare(gid)
        with self.client.transaction():
            self.client.put("c", "")
            self.client.rollback()
        self.assertEqual((self.client.prepared(), list(self.client.names(b"."))), (["a", "b"], []))
        self.assertEqual((self.client.read("a", gid="a"), *self.client.diff(gid="a")), (b"held", Change(b"a", "added")))
        self.client.commit_prepared("a")
        self.client.rollback_prepared("b", wait=True)
        self.assertEqual(sorted(os.listdir(self.root)), [".undo", "a"])

    def test_data_of_any_size_is_one_transaction(self) -> None:
        data = os.urandom(1 << 20) * 70
        self.client.put("big", data)
        self.assertTrue((self.root / "big").read_bytes() == data)
        small = [{"op": "put", "path": str(n), "data": data[: 1 << 20]} for n in range(9)]
        with self.assertRaises(Refused) as caught:
            self.client.apply(*small, {"op": "put", "path": "f", "data": io.BytesIO()}, {"op": "rmdir", "path": "no"})
        self.assertEqual((caught.exception.index, list(self.client.names(b"."))), (10, [b"big"]))

    def test_a_stream_that_fails_leaves_nothing_for_the_next(self) -> None:
        class Failing(io.BytesIO):
            def read(self, size: int | None = -1) -> bytes:
                return super().read(size) or str(1 / 0).encode()

        with self.assertRaises(ZeroDivisionError):
            self.client.put("f", Failing(b"stale"))
        self.client.put("f", io.BytesIO(b"fresh"))
        self.assertEqual(self.client.read("f"), b"fresh")
        with self.assertRaisesRegex(Refused, "ZeroDivisionError"), self.client.transaction():
            self.assertRaises(ZeroDivisionError, self.client.put, "f", Failing(b"stale"))

    def test_a_nested_transaction_fails_the_whole_outer_one(self) -> None:
        with self.assertRaises(Refused), self.client.transaction():
            self.client.put("before", "")
            with self.assertRaisesRegex(Refused, "already open"), self.client.transaction():
                pass
            self.client.put("after", "")
        self.assertEqual(list(self.client.names(b".")), [])

    def test_slips_are_refused_or_understood(self) -> None:
        self.assertRaisesRegex(TypeError, "is a path", self.client.put, "f", Path("source"))
        self.assertRaisesRegex(TypeError, "not a list", self.client.apply, [{"op": "mkdir", "path": "d"}])
        self.assertRaisesRegex(ConnectionError, "within the root", Client.for_root, self.root / "sub")
        self.client.put("f", "text", mode=0o100640)
        self.client.apply({"op": "expect", "path": "f", "data": io.BytesIO(b"text")})
        self.assertEqual(self.client.stat("f").mode, 0o640)

    def test_a_second_thread_is_refused(self) -> None:
        pool, client = self.enterContext(ThreadPoolExecutor()), self.client

        class Interrupted(io.BytesIO):
            def read(self, size: int | None = -1) -> bytes:
                error = pool.submit(client.put, "g", "").exception()
                return super().read(size) if isinstance(error, RuntimeError) else b""

        client.put("f", Interrupted(b"mine"))
        self.assertEqual((list(client.names(b".")), client.read("f")), ([b"f"], b"mine"))

    def test_a_read_never_joins_two_files(self) -> None:
        other, call = self.enterContext(Client.for_root(self.root)), self.client.call
        other.apply(*({"op": "put", "path": name, "data": name * 4} for name in "ab"))
        swaps = 1

        def in_halves(method: str, **params: object) -> dict[str, Any]:
            nonlocal swaps
            part = call(method, length=2, **params)
            if (swaps := swaps - 1) >= 0:
                other.apply({"op": "rename", "from": "a", "to": "b", "flag": "exchange"})
            return part

        self.enterContext(mock.patch.object(self.client, "call", in_halves))
        self.assertEqual(self.client.read("a"), b"bbbb")
        swaps = 99
        self.assertRaisesRegex(Refused, "replaced", self.client.read, "a")

    def test_a_read_never_joins_two_versions_of_one_file(self) -> None:
        other, call = self.enterContext(Client.for_root(self.root)), self.client.call
        other.put("f", "aaaa")
        writes = ["bbbb"]

        def in_halves(method: str, **params: object) -> dict[str, Any]:
            part = call(method, length=2, **params)
            if writes:
                other.apply({"op": "write", "path": "f", "offset": 0, "data": writes.pop()})
            return part

        self.enterContext(mock.patch.object(self.client, "call", in_halves))
        self.assertEqual(self.client.read("f"), b"bbbb")
        writes.extend(["cccc", "dddd"] * 9)
        with self.assertRaises(Refused) as caught:
            self.client.read("f")
        self.assertEqual(caught.exception.kind, "conflict")

    def test_a_source_may_read_through_the_client_but_not_disturb_its_upload(self) -> None:
        class Calling(io.BytesIO):
            def __init__(self, call: Callable[[], object]) -> None:
                super().__init__(b"outer")
                self.call = call

            def read(self, size: int | None = -1) -> bytes:
                if self.tell() == 2:
                    self.call()
                return super().read(2)

        def swallow(call: Callable[[], object]) -> Callable[[], object]:
            return lambda: self.assertRaisesRegex(RuntimeError, "another client", call)

        client = self.client
        nested: list[Callable[[], object]] = [
            lambda: client.put("inner", io.BytesIO(b"inner")),
            lambda: client.apply({"op": "mkdir", "path": "d"}, {"op": "put", "path": "d/f", "data": io.BytesIO()}),
            lambda: client.call("upload", data=b"inner"),
            client.rollback,
        ]
        for call in nested:
            self.assertRaisesRegex(RuntimeError, "another client", client.put, "f", Calling(call))
            self.assertEqual(list(client.names(b".")), [])
        for call in (*map(swallow, nested), lambda: client.stat(".")):
            client.put("f", Calling(call))
            self.assertEqual((list(client.names(b".")), client.read("f")), ([b"f"], b"outer"))

    def test_a_source_that_has_nothing_yet_is_not_at_its_end(self) -> None:
        for op in ("put", "expect"):
            source, sink = os.pipe()
            self.addCleanup(os.close, sink)
            os.set_blocking(source, False)
            os.write(sink, b"a part")
            with open(source, "rb", buffering=0) as data:
                self.assertRaises(BlockingIOError, self.client.apply, {"op": op, "path": "f", "data": data})
        self.assertEqual(list(self.client.names(b".")), [])

    def test_a_forked_process_can_neither_use_nor_hold_the_connection(self) -> None:
        script = """if True:
            import os, unittest, undo_client
            client, other = (undo_client.Client(".undo/socket") for _ in range(2))
            client.call("begin")
            client.put("f", "uncommitted")
            if not (child := os.fork()):
                for call in (lambda: client.read("f"), lambda: client.put("g", ""), client.rollback):
                    unittest.TestCase().assertRaisesRegex(RuntimeError, "fork", call)
                client.close()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            assert list(client.names(b".")) == [b"f"]

            until_exit, alive = os.pipe()
            if not os.fork():
                os.close(alive)
                os.read(until_exit, 1)
                os._exit(0)
            client.close()
            other.put("f", "the lock is free")
        """
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        subprocess.run([sys.executable, "-Bc", script], cwd=self.root, env=environment, check=True)
        self.assertEqual(self.client.read("f"), b"the lock is free")

    def test_a_timeout_leaves_the_outcome_of_a_decision_unknown(self) -> None:
        path = str(self.root.parent / "silent")
        listener = self.enterContext(socket.socket(socket.AF_UNIX))
        listener.bind(path)
        listener.listen(16)
        self.addCleanup(socket.setdefaulttimeout, socket.getdefaulttimeout())
        socket.setdefaulttimeout(0.01)
        for method in ("commit", "prepare", "commit_prepared", "rollback_prepared", "undo", "redo", "apply", "stat"):
            with Client(path) as client:
                self.assertRaises(TimeoutError if method == "stat" else OutcomeUnknown, client.call, method)
                self.assertRaisesRegex(ConnectionError, "closed", client.call, "stat")

    def test_paths_may_be_of_any_type(self) -> None:
        name = os.fsdecode(b"\xff")
        self.client.apply({"op": "mkdir", "path": Path("d")}, {"op": "symlink", "path": name, "target": Path("d")})
        self.client.put(Path(name, "é"), "text", mode=0o600)
        self.assertEqual(list(self.client.names(Path("d"))), ["é"])
        self.assertEqual((self.client.stat("d/é").mode, self.client.stat(name).target), (0o600, b"d"))

    def test_an_open_file_changes_only_what_its_block_writes(self) -> None:
        for text in "ab":
            with self.client.open("f", "a", encoding="utf-16") as file:
                file.write(text)
        before = self.client.stat("f")
        with self.client.open("f", "r+", encoding="utf-16") as file:
            self.assertEqual(file.read(), "ab")
        self.assertEqual(self.client.stat("f"), before)

    def test_a_missing_file_keeps_its_errno_in_another_process(self) -> None:
        with self.assertRaises(FileNotFoundError) as caught:
            self.client.read("missing")
        self.assertEqual(pickle.loads(pickle.dumps(caught.exception)).errno, "ENOENT")

    def test_a_rollback_can_wait(self) -> None:
        for wait in (True, False):
            with self.assertRaises(KeyError), self.client.transaction(wait=wait, instant_abort_threshold=0):
                self.client.put("f", "")
                raise KeyError
            self.assertEqual((self.root / "f").exists(), not wait)

    def test_a_savepoint_keeps_the_rest(self) -> None:
        with self.client.transaction():
            self.client.put("kept", "")
            with self.assertRaises(Refused), self.client.savepoint():
                self.client.apply({"op": "mkdir", "path": "undone"}, {"op": "mkdir", "path": "kept"})
        self.assertEqual(list(self.client.names(b".")), [b"kept"])

    def test_history(self) -> None:
        for text in ("one", "two"):
            with self.client.transaction(label=text):
                self.client.put("f", text)
        two, one = self.client.history(Path("f"))
        self.assertEqual((two.label, two.modified, one.added), ("two", 1, 1))
        self.assertEqual([self.client.read("f", entry=two.id, side=it) for it in ("before", "after")], [b"one", b"two"])
        with self.assertRaises(Refused) as caught:
            self.client.undo(one.id)
        self.assertEqual([it.path for it in caught.exception.conflicts], [b"f"])
        self.assertRaises(ValueError, self.client.undo, paths=[])
        self.assertEqual((self.client.undo(paths=["f"]).entries, self.client.read("f")), ([two.id], b"one"))
        self.assertEqual((self.client.redo().changes, self.client.read("f")), ([Change(b"f", "modified")], b"two"))
        self.client.forget(one.id)
        self.assertEqual([entry.kind for entry in self.client.history()], ["redo", "undo", "committed"])

    def test_an_undo_can_exclude_and_merge(self) -> None:
        self.client.put("f", "1\n2\n3\n4\n5\n")
        with self.client.transaction(label="edit"):
            self.client.put("f", "one\n2\n3\n4\n5\n")
            self.client.put("a.log", "")
        (edit,) = self.client.history()
        self.assertEqual([it.path for it in self.client.diff(since=edit.id, entry=edit.id)], [b"a.log", b"f"])
        self.client.put("f", "one\n2\n3\n4\nfive\n")
        self.client.undo(exclude="*.log", merge=True)
        self.assertEqual(self.client.read_all("f", "a.log"), [b"1\n2\n3\n4\nfive\n", b""])

    def test_a_lost_daemon_never_passes_for_a_commit(self) -> None:
        other = self.enterContext(Client.for_root(self.root))
        with self.assertRaises(ConnectionError), other.transaction():
            with self.assertRaises(OutcomeUnknown), self.client.transaction():
                self.daemon.kill()
                self.daemon.wait()
            self.assertRaises(ConnectionError, other.put, "f", "")

    def test_an_interrupted_call_gives_its_answer_to_no_other(self) -> None:
        self.addCleanup(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, signal.default_int_handler))
        other = self.enterContext(Client.for_root(self.root))
        with other.transaction():
            other.put("f", "locked")
            with self.assertRaises(KeyboardInterrupt), self.client.transaction():
                signal.setitimer(signal.ITIMER_REAL, 0.2)
                self.client.put("f", "waits")
        self.assertRaises(ConnectionError, self.client.read, "f")

    def test_only_an_older_daemon_is_a_version_mismatch(self) -> None:
        class Released(socketserver.StreamRequestHandler):
            def handle(self) -> None:
                error = {"code": -32601, "message": "there is no such method", "data": {"kind": "invalid"}}
                for line in self.rfile:
                    answer = {"result": {}} if json.loads(line)["method"] == "root" else {"error": error}
                    self.wfile.write(json.dumps(answer).encode() + b"\n")

        path = str(self.root.parent / "old")
        server = self.enterContext(socketserver.ThreadingUnixStreamServer(path, Released))
        threading.Thread(target=server.serve_forever).start()
        self.addCleanup(server.shutdown)
        with Client(path) as client, self.assertRaisesRegex(VersionMismatch, "speaks protocol 1"):
            client.history()
        with self.assertRaises(Refused) as caught:
            self.client.call("misspelt")
        self.assertNotIsInstance(caught.exception, VersionMismatch)
