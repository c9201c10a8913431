"""ptaskd stop"""

import click

from ptaskd.cli.help import Command
from ptaskd.cli.lifecycle import own_slot, stop_options
from ptaskd.cli.output import is_personal, say
from ptaskd.cli.pool import pool_paths
from ptaskd.errors import NotRunning
from ptaskd.ipc.slots import SUPERVISOR
from ptaskd.pool import requirements


@click.command("stop", cls=Command)
@stop_options
def stop_pool(grace: float | None, drain: bool) -> None:
    """Stop the pool.

    \b
    Examples:
      ptaskd stop
      ptaskd stop --drain

    Running tasks get the signal TERM, and KILL if they outlast the grace period. They go back to their queue, and run
    again after the next 'ptaskd start', unless they have '--on-interrupt fail'. Queued tasks and all results are kept.
    """
    from ptaskd.daemon import stop

    try:
        (paths := pool_paths()).check()
    except NotRunning:
        say(f"already stopped: there is no pool {'of your own yet' if is_personal() else 'here'}")
        return
    requirements.check_kernel()
    if (own := own_slot(paths, "stop")) is None:
        say("stopped" if stop.stop(paths, grace, drain, say) else "already stopped")
    else:
        stop.stop_from_inside(paths, grace, drain, own, say)
        say(f"the pool stops when {'on_finish' if own == SUPERVISOR else 'this task'} has ended")
