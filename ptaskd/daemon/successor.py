"""The new code's half of a reload. A running supervisor calls it by this name, with these arguments."""

import json
import sys
import traceback

from ptaskd.config.paths import Paths
from ptaskd.daemon import preflight
from ptaskd.daemon.handover import Handover
from ptaskd.daemon.service import Service
from ptaskd.daemon.start import activated_fifos, supervisor_lock
from ptaskd.errors import PtaskdError
from ptaskd.ipc import control
from ptaskd.ipc.log import ERROR, Log
from ptaskd.system.startup import open_standard_streams, use_utf8


def try_settings(paths: Paths, socket_activated: list[int]) -> None:
    try:
        launch, notices = preflight.for_reload(paths, socket_activated)
        print(json.dumps({"launch": launch._asdict(), "notices": notices}, default=str))
    except (PtaskdError, OSError) as error:
        print(json.dumps(control.refusal(error)))


def take_over(paths: Paths, descriptor: int) -> None:
    try:
        handover = Handover.receive(descriptor)
        with supervisor_lock(paths):
            service = Service(paths, handover.launch, handover.echo, activated_fifos(), handover)
            service.take_over(handover)
            service.run()
    except Exception:
        Log(paths.log).write(f"the supervisor failed: {traceback.format_exc()}", ERROR)
        raise


if __name__ == "__main__":
    open_standard_streams()  # a detached supervisor of the first release loses some in the exec
    use_utf8()
    step, directory, *numbers = sys.argv[1:]
    if step == "try":
        try_settings(Paths(directory), [int(number) for number in numbers])
    else:
        take_over(Paths(directory), int(numbers[0]))
