"""The templates, and the filters that they share with the terminal's reports. All values are escaped."""

from collections.abc import Mapping
from datetime import UTC, datetime
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ptaskd import __version__
from ptaskd.model.escaping import printable
from ptaskd.model.units import show_duration, show_size
from ptaskd.report import text


def link(path: str, query: Mapping[str, object]) -> str:
    """Values that are None or empty are left out, and a list repeats its key."""
    given = {key: value for key, value in query.items() if value is not None and value != ""}
    encoded = urlencode(given, doseq=True, errors="surrogateescape")
    return f"{path}?{encoded}" if encoded else path


def _ago(moment: datetime | None) -> str:
    """ "5m03s ago" or "in 2h00m", with the exact time as its tooltip."""
    if moment is None:
        return ""
    seconds = round((datetime.now(UTC) - moment).total_seconds())
    span = show_duration(abs(seconds))
    words = "just now" if seconds == 0 else f"{span} ago" if seconds > 0 else f"in {span}"
    exact = f"{text.local(moment)} {moment.astimezone():%Z}"
    return Markup('<time datetime="{}" title="{}">{}</time>').format(moment.isoformat(), exact, words)


TEMPLATES = Environment(
    loader=PackageLoader("ptaskd.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.globals["version"] = __version__
TEMPLATES.filters.update(
    ago=_ago,
    local=lambda moment: "" if moment is None else text.local(moment),
    duration=lambda seconds: "" if seconds is None else show_duration(seconds),
    size=lambda count: "" if count is None else show_size(count),
    number=lambda count: "" if count is None else f"{count:,}",
    plural=text.plural,
    printable=printable,
    clip=text.clip,
    label=text.label_of,
    command=text.command_of,
    cause=text.result_of,
    run_time=text.run_time,
    grants=text.show_grants,
)
