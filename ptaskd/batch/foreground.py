"""The front's one loop: feed the store from the source, look at what came of it, and say when to stop."""

import select
import time
from collections.abc import Sequence

from ptaskd.batch.console import Console
from ptaskd.batch.family import Family
from ptaskd.batch.progress import Watch
from ptaskd.batch.record import Record
from ptaskd.batch.resume import Successes, without_positions
from ptaskd.batch.source import Source
from ptaskd.batch.supervisor import Order, SupervisorProcess
from ptaskd.model.task import DEFAULT_QUEUE, Draft
from ptaskd.store import Store

_SHORTEST_GATHERING, _LONGEST_GATHERING = 0.025, 0.15
"""One look at many tasks costs much less than a look at each, so hints gather: longer, if looks are slow."""

_TIME_TO_DIE = 1.0
"""A killed process closes its pipes a moment before it counts as dead."""

_STDOUT = 1


class Foreground:
    def __init__(
        self,
        record: Record,
        store: Store,
        console: Console,
        keeper: SupervisorProcess,
        watch: Watch,
        successes: Successes,
        fail_fast: bool,
    ) -> None:
        self._record = record
        self._store = store
        self._console = console
        self._keeper = keeper
        self._watch = watch
        self._successes = successes
        self._fail_fast = fail_fast
        self._has_history = bool(store.queries.last_id())
        self._looked_at, self._gathering = 0.0, _SHORTEST_GATHERING
        self._has_news = False
        self.ordered: Order | None = None
        self.lost_its_reader = self.lost_its_keeper = False

    def run(self, source: Source, family: Family) -> None:
        """Returns when no task runs any more."""
        keeper, watch = self._keeper, self._watch
        while not keeper.stopped:
            readable = self._wait(source)
            self._has_news |= keeper.news in readable
            self.lost_its_reader |= _STDOUT in readable
            if keeper.death in readable:
                self._stand_in_for_keeper(source, family)
            source.attend(readable, self._admit)
            ended = self._look() if self._time_to_look() == 0 else []
            self._console.flush()
            if self.ordered is None and not self.lost_its_keeper:
                self._decide(source)
            if self.ordered is not None:
                source.stop()
            source.ended(ended)
            if self._console.can_draw:
                watch.draw(source.unread())
        if self.ordered is None and select.select([keeper.death], [], [], _TIME_TO_DIE)[0]:
            self._stand_in_for_keeper(source, family)

    def order(self, order: Order) -> None:
        self.ordered = order
        self._keeper.order(order)

    def _stand_in_for_keeper(self, source: Source, family: Family) -> None:
        """Nothing else would end the tasks. A script gets TERM, for the sake of its EXIT trap."""
        if not self.lost_its_keeper:
            self.lost_its_keeper = True
            source.stop()
            source.terminate()
            family.kill(source.groups)

    def _wait(self, source: Source) -> set[int]:
        """A pipe reports the loss of its last reader unasked, so a batch ends even if it has nothing to print."""
        waiting = select.poll()
        for descriptor in source.descriptors(self._watch.queued) + [self._keeper.news] * (not self._has_news):
            waiting.register(descriptor, select.POLLIN)
        if not self.lost_its_keeper:
            waiting.register(self._keeper.death, select.POLLIN)
        if not self.lost_its_reader:
            waiting.register(_STDOUT, 0)
        timeouts = (each * 1000 for each in (source.timeout, self._time_to_look()) if each is not None)
        return {descriptor for descriptor, _ in waiting.poll(min(timeouts, default=None))}

    def _look(self) -> list[int]:
        self._looked_at, self._has_news = time.monotonic(), False
        self._record.check_store()
        ended = self._watch.look(self._keeper.hints(), stopping=self.ordered is not None)
        self._gathering = min(max(20 * (time.monotonic() - self._looked_at), _SHORTEST_GATHERING), _LONGEST_GATHERING)
        return ended

    def _time_to_look(self) -> float | None:
        interval = self._gathering if self._has_news else self._watch.timeout
        return interval and max(0.0, self._looked_at + interval - time.monotonic())

    def _decide(self, source: Source) -> None:
        if source.done and not self._watch.open:
            self.order(Order.FINISH)
        elif self._console.failure or self.lost_its_reader:
            self.order(Order.STOP)
        elif self._fail_fast and self._watch.failed:
            self.order(Order.DRAIN)

    def _admit(self, drafts: list[Draft]) -> Sequence[int]:
        drafts, store = self._successes.remaining(drafts), self._store
        if self._has_history:
            drafts = [without_positions(draft) for draft in drafts]
        with store.transaction():
            first = store.queries.last_id() + 1
            store.enqueue.ingest("batch", 0, drafts)
            ids = range(first, store.queries.last_id() + 1)
            if self._fail_fast and any(draft.rejection for draft in drafts):
                store.changes.set_paused([DEFAULT_QUEUE], True)
        self._watch.queued += len(ids)
        self._watch.open += len(ids)
        self._has_news = True
        return ids
