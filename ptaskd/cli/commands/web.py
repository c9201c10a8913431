"""ptaskd web"""

import signal

import click

from ptaskd.cli.help import Command
from ptaskd.cli.output import say
from ptaskd.cli.pool import open_session, pool_paths
from ptaskd.errors import UsageError


@click.command(cls=Command)
@click.option(
    "--listen",
    metavar="HOST:PORT",
    default="127.0.0.1:8642",
    help="The address to listen on. Port 0 picks a free one. [default: 127.0.0.1:8642]",
)
@click.option("--allow-changes", is_flag=True, help="Add buttons that cancel, retry, pause and resume.")
def web(listen: str, allow_changes: bool) -> None:
    """Serve a dashboard of the pool for your browser.

    \b
    Examples:
      ptaskd web
      ptaskd web --listen 127.0.0.1:9000 --allow-changes

    It prints the dashboard's URL, and runs until you press Ctrl-C. The URL holds a secret token, so share it only
    with those who may see the tasks. The paths /metrics and /healthz need no token.

    The dashboard is an optional part of ptaskd, which 'pip install "ptaskd[web]"' adds.
    """
    try:
        from ptaskd.web.server import Server
    except ModuleNotFoundError as error:
        raise UsageError(f"the dashboard needs {error.name}; install it with pip install 'ptaskd[web]'") from None
    with open_session():  # refuse a directory that has no pool
        server = Server(pool_paths(), listen, allow_changes)
    signal.signal(signal.SIGTERM, server.handle_exit)
    print(server.url, flush=True)
    if not server.is_loopback:
        say("other machines can reach this address, and HTTP is not encrypted; prefer an SSH tunnel")
    server.serve_forever()
