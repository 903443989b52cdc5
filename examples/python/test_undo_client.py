"""Tests the client against a real daemon: the program that UNDO_BIN names, or `undo-bin`."""

import os
import subprocess
import tempfile
import unittest

from undo_client import Client, Refused


class ClientTest(unittest.TestCase):
    def setUp(self):
        root = self.enterContext(tempfile.TemporaryDirectory())
        command = [os.environ.get("UNDO_BIN", "undo-bin"), "daemon", "--root", root, "--metrics", "off"]
        daemon = self.enterContext(subprocess.Popen(command, stderr=subprocess.PIPE))
        self.addCleanup(daemon.terminate)
        next(line for line in daemon.stderr if b" ready " in line)
        self.client = self.enterContext(Client(f"{root}/.undo/socket"))

    def test_any_bytes_come_back(self):
        data = bytes(range(256)) * 70_000
        with self.client.transaction():
            self.client.apply({"op": "put", "path": b"\xff", "data": data})
        self.assertEqual(list(self.client.names()), [b"\xff"])
        self.assertTrue(self.client.read(b"\xff") == data)

    def test_a_failure_rolls_back(self):
        with self.assertRaises(Refused) as caught, self.client.transaction():
            self.client.apply({"op": "mkdir", "path": "d"}, {"op": "unlink", "path": "missing"})
        self.assertEqual((caught.exception.kind, caught.exception.errno, caught.exception.index), ("io", "ENOENT", 1))
        self.assertEqual(list(self.client.names()), [])
