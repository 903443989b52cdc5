#!/usr/bin/env python3
"""service restart|stop|check|audit: a service that adds rows to data/app.db, and lists each one that is committed."""

import fcntl
import os
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

ANSWERED, STOP = Path("data/answered"), Path("data/stop")


def connect() -> sqlite3.Connection:
    return sqlite3.connect("data/app.db", isolation_level=None, timeout=60)


def answers() -> list[list[str]]:
    return [line.split() for line in ANSWERED.read_text().split("\n")[:-1]]


def serve() -> None:
    version, db = Path("version").read_text().strip(), connect()
    db.execute("create table if not exists requests(id integer primary key, version)")
    with open("data/lock", "a") as lock, ANSWERED.open("a", buffering=1) as answered:
        fcntl.flock(lock, fcntl.LOCK_EX)
        while not STOP.exists():
            row = db.execute("insert into requests(version) values (?)", [version]).lastrowid
            answered.write(f"{row} {version}\n")
            time.sleep(0.01)


def stop() -> None:
    STOP.touch()
    with open("data/lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
    STOP.unlink()


def next_answer() -> str:
    """The version that answers the next request."""
    known = len(answers())
    for _ in range(6000):
        if len(answers()) > known:
            return answers()[-1][1]
        time.sleep(0.01)
    sys.exit("the service does not answer")


def restart() -> None:
    stop()
    ANSWERED.touch()
    with open(os.devnull, "r+") as null:
        subprocess.Popen([sys.executable, __file__, "serve"], stdin=null, stdout=null, stderr=null)
    next_answer()


def check() -> None:
    version = next_answer()
    print(version)
    sys.exit(version == "broken")


def audit() -> None:
    db = connect()
    rows = [[str(row), version] for row, version in db.execute("select * from requests")]
    lost = [answer for answer in answers() if answer not in rows]
    print(lost or db.execute("pragma integrity_check").fetchone()[0])


{"serve": serve, "stop": stop, "restart": restart, "check": check, "audit": audit}[sys.argv[1]]()
