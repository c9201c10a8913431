"""ptaskd restart"""

import os

import click

from ptaskd.cli.help import Command
from ptaskd.cli.lifecycle import own_slot, start_pool, start_user_unit, stop_options
from ptaskd.cli.output import is_personal, say
from ptaskd.cli.pool import pool_paths
from ptaskd.config.settings import Launch
from ptaskd.errors import PtaskdError, UsageError
from ptaskd.ipc.slots import OUT_OF_REACH, SUPERVISOR, Slots
from ptaskd.pool import requirements


@click.command(cls=Command)
@stop_options
def restart(grace: float | None, drain: bool) -> None:
    """Stop the pool and start it again.

    \b
    Examples:
      ptaskd restart
      ptaskd restart --drain

    The pool keeps its options and its number of workers, and takes your present environment. Running tasks are ended
    and queued again, as by 'ptaskd stop'. To apply new settings without ending any task, use 'ptaskd reload'.
    """
    from ptaskd.config.settings import read_settings_file
    from ptaskd.daemon import personal, stop
    from ptaskd.execution.check import check_runners
    from ptaskd.pool.requirements import allow_descriptors

    (paths := pool_paths()).check()
    for warning in requirements.check(paths.directory):
        say(warning)
    launch, slots = Launch.load(paths) or Launch(), Slots(paths)
    slots.refuse_other_machine()
    if slots.holder(SUPERVISOR) == OUT_OF_REACH:
        raise PtaskdError("the pool runs in another PID namespace, and would move into this one; restart it there")
    if slots.holder(SUPERVISOR) == 1:
        raise PtaskdError(
            "the supervisor is PID 1, so stopping it would end this container; "
            "run 'ptaskd reload', or restart the container"
        )
    if (own := own_slot(paths, "restart")) == SUPERVISOR:
        raise UsageError("on_finish cannot restart its own pool, which would run it again; use 'ptaskd reload'")
    if launch.batch:
        owner = "an Executor, which only its program" if launch.is_executor else "a batch, which only 'ptaskd run'"
        raise UsageError(f"{paths.directory} holds the record of {owner} can start")
    by_unit = is_personal() and own is None and personal.has_unit()
    if not by_unit and slots.holder(SUPERVISOR) is not None and slots.note(SUPERVISOR).get("systemd"):
        raise PtaskdError("systemd runs this pool; use 'systemctl restart' on its unit")
    if own is not None:
        _take_environment_of(slots.holder(own))
    settings = launch._replace(file=read_settings_file(paths)).settings(paths)
    check_runners(paths, settings)  # a bad file or a missing handler must not leave the pool stopped
    allow_descriptors(settings.workers)
    if own is None:
        stop.stop(paths, grace, drain, say)
    else:
        stop.stop_from_inside(paths, grace, drain, own, say)
        stop.kill_supervisor(paths)
    if not (start_user_unit(paths) if by_unit else start_pool(paths, dict(launch.flags), scale=launch.scale)):
        say(f"already started in {paths.directory}")


def _take_environment_of(worker: int | None) -> None:
    """When a task restarts its pool, the new pool must get the old pool's environment, and not the task's."""
    from ptaskd.pool.process_membership import environment_of
    from ptaskd.system.process import TOKEN_VARIABLE

    if worker and (environment := environment_of(worker)):
        environment.pop(TOKEN_VARIABLE, None)
        for name in os.environ.keys() - environment.keys() - {TOKEN_VARIABLE}:  # the daemon erases the token itself
            del os.environ[name]
        os.environ.update(environment)
