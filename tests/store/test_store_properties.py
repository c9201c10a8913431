"""Any sequence of operations keeps a store's counts and states true, on both engines."""

from collections import Counter
from contextlib import suppress

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from stores import CRASH, FAILURE, STOPPED, SUCCESS, claim_next, draft, everything, only

from ptaskd.errors import UsageError
from ptaskd.model.task import ENDED, OPEN, UNSUCCESSFUL, Selection, State

LIMIT = 2
picks = st.integers(0, 30)
outcomes = st.sampled_from([SUCCESS, FAILURE, STOPPED, CRASH])
options = st.fixed_dictionaries(
    {},
    optional={
        "queue": st.sampled_from(["default", "narrow"]),
        "priority": st.integers(-1, 1),
        "unique": st.sampled_from("ab"),
        "retries": st.integers(0, 1),
        "after": st.lists(picks, min_size=1, max_size=2),
        "after_any": st.lists(picks, min_size=1, max_size=2),
    },
)


class Operations(RuleBasedStateMachine):
    """`tasks` is what the store last listed. The rest is known without asking it."""

    def __init__(self, store):
        super().__init__()
        self.store = store
        self.tasks, self.claims, self.spent = {}, {}, []
        self.paused, self.pruned, self.revivable = set(), set(), False
        self.needs_success, self.keys, self.starts = {}, {}, Counter()
        self.last_id = 0

    def teardown(self):
        self.store.close()

    def pick(self, number):
        return list(self.tasks)[number % len(self.tasks)] if self.tasks else 1

    def resolved(self, given):
        return {
            key: [self.pick(each) for each in value] if key.startswith("after") else value
            for key, value in given.items()
            if self.tasks or not key.startswith("after")
        }

    def next_to_run(self):
        tasks = {task.id: task for task in everything(self.store)}
        full = sum(claim.queue == "narrow" for claim in self.claims.values()) >= LIMIT
        ready = [
            task
            for task in tasks.values()
            if task.state == "queued"
            and task.queue not in self.paused | ({"narrow"} if full else set())
            and not any(parent in tasks and tasks[parent].state in OPEN for parent in task.after)
        ]
        return min(((-task.priority, task.id) for task in ready), default=(0, None))[1]

    @initialize(several=st.lists(options, min_size=3, max_size=6))
    def fill(self, several):
        for given in several:
            self.submit(given, False)
            self.everything_is_true()

    @rule(given=options, as_line=st.booleans())
    def submit(self, given, as_line):
        given = self.resolved(given)
        twins = [task for task, key in self.keys.items() if key == given.get("unique", 0) and self.is_open(task)]
        if as_line:
            self.store.enqueue.ingest("stream", 1, [draft(retry_delay=0, **given)])
        else:
            ids = self.store.enqueue.submit([draft(retry_delay=0, **given)], durable=False)
            assert ids == (twins or [self.last_id + 1])
        if not twins:
            self.last_id += 1
            self.keys[self.last_id], self.needs_success[self.last_id] = given.get("unique"), given.get("after", [])

    def is_open(self, task):
        return task in self.tasks and self.tasks[task].state in OPEN

    @rule()
    def claim(self):
        expected = self.next_to_run()
        assert self.note(claim_next(self.store, 1)) == expected

    def note(self, claim):
        if claim:
            self.starts[claim.id] += 1
            self.claims[claim.id] = claim
            assert claim.attempt == self.starts[claim.id]
        return claim and claim.id

    @rule(number=picks, outcome=outcomes, then_claim=st.booleans())
    def finish(self, number, outcome, then_claim):
        if not self.claims:
            return self.claim()
        self.spent.append(claim := self.claims.pop(list(self.claims)[number % len(self.claims)]))
        with self.store.transaction():
            state = self.store.attempts.finish(claim, outcome)
            if then_claim:
                self.claim()
        assert state is not None and (state is State.SUCCEEDED) == (outcome is SUCCESS)
        return None

    @rule(number=picks, outcome=outcomes)
    def finish_late(self, number, outcome):
        if self.spent:
            assert self.store.attempts.finish(self.spent[number % len(self.spent)], outcome) is None

    @rule(numbers=st.lists(picks, min_size=1, max_size=3))
    def cancel(self, numbers):
        if self.tasks:
            ids = {self.pick(each) for each in numbers}
            assert self.store.changes.cancel(only(*ids)) == sorted(filter(self.is_open, ids))

    @rule(number=st.none() | picks)
    def retry(self, number):
        self.revivable = True
        with suppress(UsageError):
            self.store.changes.retry(Selection() if number is None else only(self.pick(number)))

    @rule(number=picks, given=options)
    def edit(self, number, given):
        task, given = self.pick(number), self.resolved(given)
        with suppress(UsageError):
            self.store.changes.edit(only(task), draft(**given).options, lambda old: old)
            self.keys[task] = given.get("unique", self.keys[task])
            kept = set(self.needs_success[task]) - set(given.get("after_any", []))
            self.needs_success[task] = given.get("after", kept)

    @rule(queue=st.sampled_from(["default", "narrow"]), paused=st.sampled_from([True, False, False]))
    def set_paused(self, queue, paused):
        self.store.changes.set_paused([queue], paused)
        (self.paused.add if paused else self.paused.discard)(queue)

    @rule(number=picks)
    def prune(self, number):
        if self.tasks:
            task = self.pick(number)
            needed = any(task in each.after and each.state in OPEN for each in self.tasks.values())
            gone = self.store.pruning.delete([task])
            assert gone == ([] if needed or self.is_open(task) else [task])
            self.pruned.update(gone)

    @rule(outcome=outcomes)
    def roll_a_turn_back(self, outcome):
        with suppress(KeyError), self.store.transaction():
            self.store.enqueue.ingest("stream", 1, [draft(priority=2)])
            for claim in filter(None, [*self.claims.values(), claim_next(self.store, 1)]):
                self.store.attempts.finish(claim, outcome)
            raise KeyError
        assert everything(self.store) == list(self.tasks.values())

    @invariant()
    def everything_is_true(self):
        before, self.tasks = self.tasks, {task.id: task for task in everything(self.store)}
        assert self.tasks.keys() == set(range(1, self.last_id + 1)) - self.pruned
        counted = {(each.name, state): n for each in self.store.stats.queues() for state, n in each.counts.items()}
        assert Counter(counted) == Counter((task.queue, task.state) for task in self.tasks.values())
        assert {claim.id: claim for claim in self.store.attempts.running()} == self.claims
        open_keys = [key for task, key in self.keys.items() if key and self.is_open(task)]
        assert len(open_keys) == len(set(open_keys))
        for task in self.tasks.values():
            self.check(task, before.get(task.id))
        self.revivable = False

    def check(self, task, before):
        assert task.attempts == self.starts[task.id]
        assert (task.finished_at is not None) == (task.state in ENDED)
        assert (task.reason is not None) == (task.state == "failed")
        if before and before.state in ENDED and not self.revivable:
            assert task.state == before.state
        if task.state == "queued" and not task.attempts:
            parents = [self.tasks[each] for each in self.needs_success[task.id] if each in self.tasks]
            assert not any(parent.state in UNSUCCESSFUL for parent in parents)


def test_any_sequence_of_operations_keeps_counts_and_states_true(new_store):
    run_state_machine_as_test(
        lambda: Operations(new_store(queues={"narrow": {"limit": LIMIT}})),
        settings=settings(max_examples=15, stateful_step_count=40),
    )
