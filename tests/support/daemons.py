"""PostgreSQL, PgBouncer and NATS on loopback, from the PATH."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from ports import free_port

PASSWORD = "s3cret-pass-word"


def program(name):
    found = shutil.which(name)
    assert found, f"{name} is missing: see `make servers` and .ci/run"
    return Path(found)


class Daemon:
    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()

    def wait_until(self, is_up):
        deadline = time.monotonic() + 60
        while not is_up():
            assert self.process.poll() is None, f"{self.process.args[0]} has ended"
            assert time.monotonic() < deadline, f"{self.process.args[0]} does not come up"
            time.sleep(0.02)

    def listens(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def restart(self, seconds):
        self.stop()
        time.sleep(seconds)
        self.start()


class Nats(Daemon):
    def __init__(self, *options, with_password=True):
        self.port, self.options = free_port(), options
        self.url = f"nats://127.0.0.1:{self.port}"
        if with_password:
            self.options += ("--user", "node", "--pass", PASSWORD)
            self.url = f"nats://node:{PASSWORD}@127.0.0.1:{self.port}"

    @classmethod
    def several(cls, count):
        routes = [f"nats://127.0.0.1:{free_port()}" for _ in range(count)]
        joined = ("--cluster_name", "tests", "--routes", ",".join(routes))
        return [cls("--cluster", own, *joined) for own in routes] if count > 1 else [cls()]

    def start(self):
        words = [program("nats-server"), "-a", "127.0.0.1", "-p", str(self.port), *self.options]
        self.process = subprocess.Popen(words, stderr=subprocess.DEVNULL)
        self.wait_until(self.listens)

    def stop(self):
        self.process.kill()
        self.process.wait()


class Postgres(Daemon):
    def __init__(self, *options):
        self.port, self.options, self._numbers = free_port(), options, itertools.count()
        self.folder = Path(tempfile.mkdtemp(prefix="actorkit-postgres-"))
        self._bin, self._user = program("postgres").resolve().parent, {}
        if os.geteuid() == 0:  # It refuses to run as root.
            self._user = {"user": "nobody", "cwd": self.folder}
            shutil.chown(self.folder, "nobody")
            if not all(each.stat().st_mode & 1 for each in self._bin.parents):
                self._bin = shutil.copytree(self._bin.parent, self.folder / "copy", True) / "bin"
        (self.folder / "password").write_text(PASSWORD)
        words = ["-D", self.folder / "data", "-U", "app", "-E", "UTF8", "--locale=C", "--no-sync"]
        self._run(
            "initdb", *words, "-A", "scram-sha-256", "--pwfile", self.folder / "password"
        ).check_returncode()

    def __exit__(self, *error):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        words = ["-D", self.folder / "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self.process = subprocess.Popen(
            [self._bin / "postgres", *words, *self.options], stderr=subprocess.DEVNULL, **self._user
        )
        self.wait_until(
            lambda: not self._run("pg_isready", "-d", self.url_of("postgres")).returncode
        )

    def stop(self):
        """With no checkpoint, so that it must recover as from a crash."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def give(self, files):
        for name, source in files.items():
            copy = shutil.copy(source, self.folder / "data" / name)
            shutil.chown(copy, self._user.get("user", os.geteuid()))

    def url_of(self, database):
        return f"postgresql://app:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        self.sql(
            self.url_of("postgres"), f"CREATE DATABASE {(name := f'test{next(self._numbers)}')}"
        )
        return self.url_of(name)

    def sql(self, url, statement):
        done = self._run("psql", "-XAtq", "-v", "ON_ERROR_STOP=1", url, "-c", statement)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    def _run(self, name, *words):
        return subprocess.run(
            [self._bin / name, *words], capture_output=True, text=True, **self._user
        )


class PgBouncer(Daemon):
    def __init__(self, postgres, **settings):
        self.port, self._postgres = free_port(), postgres
        self.folder = Path(tempfile.mkdtemp(prefix="actorkit-pgbouncer-"))
        (self.folder / "users").write_text(f'"app" "{PASSWORD}"\n')
        settings |= {"listen_addr": "127.0.0.1", "listen_port": self.port, "unix_socket_dir": ""}
        settings |= {"auth_type": "scram-sha-256", "auth_file": self.folder / "users"}
        lines = ["[databases]", f"* = host=127.0.0.1 port={postgres.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines))
        self._user = {}
        if os.geteuid() == 0:  # It refuses to run as root.
            self._user = {"user": "nobody"}
            shutil.chown(self.folder, "nobody")

    def __exit__(self, *error):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        words = [program("pgbouncer"), self.folder / "pgbouncer.ini"]
        self.process = subprocess.Popen(words, stderr=subprocess.DEVNULL, **self._user)
        self.wait_until(self.listens)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def url_for(self, url):
        """The pooler's URL for the database that `url` reaches directly."""
        return url.replace(f":{self._postgres.port}/", f":{self.port}/")
