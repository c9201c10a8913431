"""How a worker or the supervisor leaves its pool. The last one to leave saves what the FIFOs still hold."""

import time
from collections.abc import Callable
from contextlib import suppress

from ptaskd.config.paths import Paths
from ptaskd.config.settings import Launch
from ptaskd.errors import PtaskdError, StoreBusy, describe
from ptaskd.intake import Intake
from ptaskd.ipc.slots import Slots
from ptaskd.pool.ingest import ingest_all

_RETRY_AFTER = 0.25


def leave_pool(paths: Paths, intake: Intake, slots: Slots, index: int, report_error: Callable[[str], None]) -> None:
    """Give up a slot and the FIFOs.

    The last process stays for as long as the disk is too full to save the FIFOs' bytes, which would go with it.
    """
    while True:
        try:
            with intake.lock:
                if not intake.pipes or any(other != index for other in slots.readers()):
                    intake.close()
                    slots.release(index)
                    return
                intake.shut_down()
                slots.stop_reading(index)
            break
        except FileNotFoundError:  # the pool's directory was deleted, so there is nowhere to save them
            break
        except (OSError, StoreBusy) as error:
            report_error(f"cannot save the last lines, so the pool is still here: {describe(error)}")
            time.sleep(_RETRY_AFTER)
    with suppress(OSError, PtaskdError):  # what is left in a spool waits for the next start
        if launch := Launch.load(paths):
            ingest_all(paths, launch, create=False)
    slots.release(index)
