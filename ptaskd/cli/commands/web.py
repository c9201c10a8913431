"""ptaskd web"""

import signal

import click

from ptaskd.cli.output import say
from ptaskd.cli.pool import open_session, pool_paths
from ptaskd.errors import UsageError


@click.command()
@click.option(
    "--listen",
    metavar="HOST:PORT",
    default="127.0.0.1:8642",
    show_default=True,
    help="The address to listen on. Port 0 picks a free one.",
)
@click.option("--allow-changes", is_flag=True, help="Add buttons that cancel, retry, pause and resume.")
def web(listen: str, allow_changes: bool) -> None:
    """Serve a dashboard for your browser, until Ctrl-C.

    The first line of output is its URL. The URL holds a token, so share it only with those who may see the tasks.
    /metrics and /healthz need no token.

    \b
    Examples:
      ptaskd web
      ptaskd -C run1 web --listen 127.0.0.1:0 --allow-changes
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
