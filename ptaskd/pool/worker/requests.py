"""Carrying out what users ask of a worker's attempt: each request once, and in the order of asking."""

import signal
from contextlib import closing, suppress

from ptaskd.config.paths import Paths
from ptaskd.errors import PtaskdError
from ptaskd.execution.attempt import Attempt
from ptaskd.ipc import journal, request_file
from ptaskd.ipc.scoreboard import JournalFull, Scoreboard
from ptaskd.ipc.slots import Slots
from ptaskd.model.requests import ENDED_FIRST, Action, AttemptRequest
from ptaskd.model.task import Claim
from ptaskd.system.flock import Flock

_LOCK_TIMEOUT = 0.5


class RequestHandler:
    """A request comes again until the store has its answer. It is then answered again, but not carried out again."""

    def __init__(self, paths: Paths, slots: Slots, index: int, scoreboard: Scoreboard) -> None:
        self._paths = paths
        self._slots = slots
        self._index = index
        self._scoreboard = scoreboard
        self._token = ""
        self._last_number = 0
        self._refusals: dict[int, str] = {}

    def handle(self, claim: Claim, attempt: Attempt) -> bool:
        """Returns whether it has put an answer in the journal, which then needs a dispatch."""
        if self._token != claim.token:
            self._token, self._last_number, self._refusals = claim.token, 0, {}
        requests = [each for each in request_file.take(self._slots, self._index) if each.token == claim.token]
        has_answered = False
        with suppress(JournalFull, PtaskdError, OSError):  # this request and those after it come again
            for request in requests:
                if request.number > self._last_number:
                    if refusal := self._carry_out(request, claim, attempt):
                        self._refusals[request.number] = refusal
                    self._last_number = request.number
                refusal = self._refusals.get(request.number, "")
                answer = journal.Answer(claim.id, claim.token, request.number, refusal, attempt.is_suspended)
                self._scoreboard.report_and_take(self._index, journal.encode_answer(answer), close=False, take=False)
                has_answered = True
        return has_answered

    def _carry_out(self, request: AttemptRequest, claim: Claim, attempt: Attempt) -> str | None:
        """Returns why not, if the request cannot take effect. A signal also reaches an attempt during its grace."""
        if attempt.ended:
            return ENDED_FIRST
        if not attempt.is_running and request.action is not Action.SIGNAL:
            return "its attempt is already being ended"
        match request.action:
            case Action.SUSPEND:
                self._suspend(attempt)
            case Action.UNSUSPEND:
                attempt.unsuspend()
            case Action.LIMIT:
                attempt.change_limits(**request.argument)
            case Action.SIGNAL:
                if attempt.is_suspended and request.argument == signal.SIGCONT:
                    return f"it is suspended; to let it go on, use 'ptaskd unsuspend {claim.id}'"
                attempt.send_signal(request.argument)
            case Action.SEND:
                if not claim.options.get("tty"):
                    return "it has no terminal to type on; submit it with --tty"
                if not attempt.type_line(bytes.fromhex(request.argument)):
                    return "it has not read the lines that were sent before, and there is no room for more"
        return None

    def _suspend(self, attempt: Attempt) -> None:
        """A task may run ptaskd itself. Stopped with one of the pool's locks, it would hold up even unsuspend."""
        with (
            closing(Flock(self._paths.store_lock, _LOCK_TIMEOUT)) as store_lock,
            closing(Flock(self._paths.scoreboard_lock, _LOCK_TIMEOUT)) as scoreboard_lock,
            store_lock,
            scoreboard_lock,
        ):
            attempt.suspend()
