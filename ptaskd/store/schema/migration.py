"""What a migration consists of, and how each engine spells it."""

from collections.abc import Mapping
from typing import NamedTuple

SQLITE = {
    "integer": "INTEGER",
    "real": "REAL",
    "text": "TEXT",
    "bytes": "BLOB",
    "clustered": "WITHOUT ROWID",
    "lead": "state, ",  # or it would prefer `by_state` to a partial index
    "trigger": "CREATE TRIGGER {name} AFTER {event} FOR EACH ROW {when} BEGIN {action}; END",
    "refusal": "SELECT RAISE(ABORT, '{message}') WHERE {condition}",
}
POSTGRES = {
    "integer": "bigint",
    "real": "double precision",
    "text": 'text COLLATE "C"',
    "bytes": "bytea",
    "clustered": "",
    "lead": "",  # it would not search by a column that the index's condition fixes, and so not by the next
    "trigger": """CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT
                      AS $$ BEGIN {action}; RETURN NULL; END $$;
                  CREATE TRIGGER {name} AFTER {event} FOR EACH ROW {when} EXECUTE FUNCTION {name}()""",
    "refusal": "IF {condition} THEN RAISE EXCEPTION '{message}'; END IF",
}


class Trigger(NamedTuple):
    """Keeps a new table right when code that does not know that table changes an old one."""

    name: str
    event: str
    action: str
    when: str = ""


class Guard(NamedTuple):
    """Undoes a transaction of earlier code that would lose what that code does not know, and says why."""

    name: str
    event: str
    condition: str
    message: str


class Migration(NamedTuple):
    tables: str = ""
    triggers: tuple[Trigger, ...] = ()
    guards: tuple[Guard, ...] = ()
    on_postgres: tuple[str, ...] = ()
    """Tuning of the tables that this migration makes."""

    def statements(self, dialect: Mapping[str, str]) -> list[str]:
        guards = [Trigger(each.name, each.event, dialect["refusal"].format_map(each._asdict())) for each in self.guards]
        triggers = [dialect["trigger"].format_map(trigger._asdict()) for trigger in (*self.triggers, *guards)]
        tuning = self.on_postgres if dialect is POSTGRES else ()
        script = ";\n".join([self.tables.format_map(dialect), *triggers, *tuning])
        return [statement for statement in script.split(";\n") if statement]
