"""Only a supervisor of the first release uses this module. Tasks are pruned in `retention`.

That supervisor imports it on first use, which may be after an upgrade has replaced its files. It survives
only its own errors, so it must get one of those, and nothing else of today's code may be imported here.
"""

from ptaskd.errors import PtaskdError


class Pruning:
    def __init__(self, database: object) -> None:
        raise PtaskdError("ptaskd was upgraded, and this pool prunes nothing until you run 'ptaskd reload'")
