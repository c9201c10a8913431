"""A real PostgreSQL server in a temporary directory, and a relay that can fail like a network.

with Server() as server:
    url = server.new_database()
    with Relay(server) as relay:
        url_of_one_host = relay.reroute(url)
"""

import os
import pwd
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import suppress
from itertools import count
from pathlib import Path
from urllib.parse import quote

import psycopg

USER = "ptaskd"
SOCKET = ".s.PGSQL.5432"


def find_programs():
    """The directory of `initdb` and `pg_ctl`, or None. Debian keeps them off the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    found = debian[-1] if debian else shutil.which("initdb")
    return Path(found).resolve().parent if found else None


class Server:
    """Runs from the moment it is made, on a Unix socket only. `settings` are those of postgresql.conf.

    USER is a superuser and needs no password. Every other role needs one.
    """

    def __init__(self, **settings):
        self.directory = Path(tempfile.mkdtemp(prefix="ptaskd-pg-"))
        self._data = self.directory / "data"
        self._numbers = count(1)
        self._owner = {}
        if os.getuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            self._owner = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.directory, nobody.pw_uid, nobody.pw_gid)
        self._run("initdb", "--username", USER, "--auth", "trust", "--encoding", "UTF8", "--no-locale", "--no-sync")
        (self._data / "pg_hba.conf").write_text(f"local all {USER} trust\nlocal all all scram-sha-256\n")
        settings = {"listen_addresses": "", "unix_socket_directories": self.directory} | settings
        with open(self._data / "postgresql.conf", "a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())
        self.start()

    def start(self):
        self._run("pg_ctl", "start", "--wait", "--log", self.directory / "log")

    def stop(self, mode="fast"):
        """`immediate` is a crash: the next start replays the log."""
        self._run("pg_ctl", "stop", "--wait", "--mode", mode)

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    @property
    def running(self):
        return (self._data / "postmaster.pid").exists()

    @property
    def pid(self):
        return int((self._data / "postmaster.pid").read_text().split()[0])

    def url(self, database="postgres", login=USER):
        return f"postgresql://{login}@/{database}?host={quote(str(self.directory), safe='')}"

    def new_database(self, options=""):
        """The URL of an empty database."""
        name = f"store_{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def new_schema(self):
        """The URL of an empty store in a schema of its own, which is much quicker to make than a database."""
        return f"{self.url()}&options=-csearch_path%3Dstore_{next(self._numbers)}"

    def sql(self, statement, url=None):
        with psycopg.connect(url or self.url(), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def close(self):
        if self.running:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGCONT)
            self.stop("immediate")
        shutil.rmtree(self.directory)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _run(self, program, *arguments):
        command = [find_programs() / program, "--pgdata", self._data, *arguments]
        options = {"cwd": self.directory, "env": {"PATH": os.defpath}, "stdin": subprocess.DEVNULL}
        done = subprocess.run(command, capture_output=True, text=True, **options, **self._owner)
        if done.returncode:
            log = self.directory / "log"
            raise RuntimeError(f"{program} failed: {done.stderr}{log.read_text()[-2000:] if log.exists() else ''}")


class Relay:
    """A proxy between one host and the server. It runs in threads of this process."""

    def __init__(self, server):
        self.directory = Path(tempfile.mkdtemp(prefix="ptaskd-relay-"))
        self.round_trips = 0
        self.connections = 0
        self.triggered = threading.Event()
        self._server = server
        self._flowing = threading.Event()
        self._flowing.set()
        self._refusing = False
        self._trap = None
        self._sockets = set()
        self._listener = socket.create_server(str(self.directory / SOCKET), family=socket.AF_UNIX)
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def reroute(self, url):
        return url.replace(quote(str(self._server.directory), safe=""), quote(str(self.directory), safe=""))

    def freeze(self):
        """Pass nothing on, and tell neither end: a pulled cable."""
        self._flowing.clear()

    def cut(self):
        """End every connection, and each new one at once."""
        self._refusing = True
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._flowing.set()

    def heal(self):
        """End a freeze or a cut. What a freeze held back arrives late."""
        self._refusing = False
        self._flowing.set()

    def trap(self, marker, fault):
        """Inject a fault once, on the next request that contains the bytes `marker`. `fault` is one of:

        `lose request` and `lose reply`, which end that connection; `cut`, which loses the reply and stays cut;
        `freeze`, before the request arrives; and `freeze midway`, once all but its last bytes have.
        """
        self.triggered.clear()
        self._trap = marker, fault

    def close(self):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        shutil.rmtree(self.directory)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.connections += 1
                threading.Thread(target=self._forward, args=[client], daemon=True).start()

    def _forward(self, client):
        with suppress(OSError), client, socket.socket(socket.AF_UNIX) as server:
            self._sockets |= {client, server}
            self._flowing.wait()
            if not self._refusing:
                server.connect(str(self._server.directory / SOCKET))
                replies = threading.Thread(target=self._forward_replies, args=[server, client], daemon=True)
                replies.start()
                with suppress(OSError):
                    self._forward_requests(client, server)
                server.shutdown(socket.SHUT_RDWR)
                replies.join()
        self._sockets -= {client, server}

    def _forward_requests(self, client, server):
        while request := client.recv(1 << 20):
            self.round_trips += request.endswith(b"S\0\0\0\4")
            if (trap := self._trap) and trap[0] in request:
                self._trap = None
                request = self._inject(trap[1], request, client, server)
                self.triggered.set()
                if not request:
                    return
            self._flowing.wait()
            server.sendall(request)
        self._flowing.wait()

    def _forward_replies(self, server, client):
        with suppress(OSError):
            while reply := server.recv(1 << 20):
                self._flowing.wait()
                client.sendall(reply)
            self._flowing.wait()
            client.shutdown(socket.SHUT_RDWR)

    def _inject(self, fault, request, client, server):
        """Returns what is left to pass on, if the connection lives."""
        if fault.startswith("freeze"):
            passed = len(request) - 3 if fault == "freeze midway" else 0
            self.freeze()
            server.sendall(request[:passed])
            return request[passed:]
        self._refusing |= fault == "cut"
        client.shutdown(socket.SHUT_RDWR)
        if fault != "lose request":
            server.sendall(request)
            server.shutdown(socket.SHUT_WR)
            hangup = select.poll()
            hangup.register(server, select.POLLRDHUP)
            hangup.poll(10_000)
        return None
