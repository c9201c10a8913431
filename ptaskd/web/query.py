"""Reading the query of a page's URL."""

from collections.abc import Mapping
from typing import Any

from starlette.requests import Request

from ptaskd.errors import UsageError
from ptaskd.model import options
from ptaskd.model.task import MAX_ID

parse_id = options.whole(1, MAX_ID)


def parse_query(request: Request, parsers: Mapping[str, options.Parser]) -> dict[str, Any]:
    """An empty value, as a form sends for a blank field, is left out. An unknown or repeated key is an error."""
    given: dict[str, str] = {}
    for key, value in request.query_params.multi_items():
        if value and given.setdefault(key, value) != value:
            raise UsageError(f"the address has several values for {key!r:.80}; give one")
    return options.parse_keys(given, parsers)
