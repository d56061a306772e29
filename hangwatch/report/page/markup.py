"""Fills the page's templates.

Every string that a template prints is stripped of control characters, cut to a length and escaped,
because paths, source lines and error messages come from the job.
"""

import base64
import functools
import hashlib
import re
from importlib import resources

import jinja2
from markupsafe import Markup, escape

from hangwatch import __version__
from hangwatch.report.wording import phrases
from hangwatch.runtime import words

MAX_CHARS = 240


def clip(text: str, limit: int = MAX_CHARS) -> str:
    """Make a text printable and cut out its middle, since its two ends say the most."""
    if len(text) > 2 * limit:
        text = text[:limit] + text[-limit:]
    text = words.plain(text)
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"


def _moment(text: str) -> str:
    """Format an ISO 8601 time as `2026-03-02 02:51:07 UTC`."""
    return re.sub(r"(?<=\d)T(?=\d)", " ", text).replace("+00:00", " UTC")


def _printed(value: object) -> object:
    return clip(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@functools.cache
def _template(name: str, *sheets: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_printed,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(
        clip=lambda text, limit: escape(clip(text, limit)),
        counted=words.count,
        where=phrases.where,
        moment=_moment,
        duration=words.duration,
        brief=words.brief_duration,
    )
    folder = resources.files(__package__) / "templates"
    style = "".join((folder / sheet).read_text("utf-8") for sheet in sheets)
    # The page's content security policy allows only the style sheet with this digest.
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    environment.globals.update(style=Markup(style), digest=digest, version=__version__)
    return environment.get_template(name)


def fill(**sections: object) -> bytes:
    """Return the page, given the variables for its templates."""
    return _template("page.html", "page.css").render(sections).encode()


def fill_history(**sections: object) -> bytes:
    """Return the page of `hangwatch history`, given the variables for its template."""
    return _template("history.html", "page.css", "history.css").render(sections).encode()
