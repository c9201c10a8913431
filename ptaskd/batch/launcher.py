"""How a batch's workers start attempts and capture output, where that differs from a pool."""

import os

from ptaskd.batch.backpressure import SEGMENT_SIZE, PacedCapture, Pacer
from ptaskd.batch.subshell import start_subshell
from ptaskd.config.paths import Paths
from ptaskd.config.settings import Settings
from ptaskd.execution.capture import Capture
from ptaskd.execution.child import CannotSpawn, Child
from ptaskd.execution.environment import granted_variables
from ptaskd.execution.launcher import Launcher
from ptaskd.model.task import Claim, Kind


class BatchLauncher(Launcher):
    """A batch that streams has a `pacer`. If its record is `temporary`, output is freed once it is printed."""

    takes_input = False

    def __init__(self, paths: Paths, settings: Settings, pacer: Pacer | None, temporary: bool) -> None:
        super().__init__(paths, settings)
        self._pacer = pacer
        self._segment_size = SEGMENT_SIZE if temporary else None

    def start(self, claim: Claim) -> Child:
        if claim.kind is Kind.SCRIPT:
            return start_subshell(claim, granted_variables(self._settings, claim))
        try:
            return super().start(claim)
        except CannotSpawn:
            directory = claim.options["cwd"]
            if os.path.isdir(directory) and os.access(directory, os.X_OK):
                raise
            # A pool would advise `edit`, which cannot help here.
            raise CannotSpawn(f"its directory {directory} is missing or closed; mend that and run it again") from None

    def capture(self, directory: str, stream: str) -> Capture:
        if self._pacer is None:
            return super().capture(directory, stream)
        return PacedCapture(directory, stream, self._pacer, self._segment_size)
