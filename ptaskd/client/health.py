"""Reading the health of a pool."""

from ptaskd.client.session import Session
from ptaskd.config.paths import Paths
from ptaskd.errors import NotRunning, StoreError
from ptaskd.model.health import Check, Health, Problem


def read_health(paths: Paths) -> Health:
    """A missing pool, or a store that cannot be read, is a problem and not an error."""
    try:
        with Session(paths) as session:
            up = session.is_up()
    except NotRunning as error:
        return Health(False, [Problem(Check.SUPERVISOR, str(error))])
    except StoreError as error:
        return Health(True, [Problem(Check.STORE, str(error))])
    return Health(up, [] if up else [Problem(Check.SUPERVISOR, "the pool is down; run 'ptaskd start'")])
