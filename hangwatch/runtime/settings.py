"""Reads the settings from flags, `HANGWATCH_*` variables and TOML files, in that precedence.

The files are the one that is given, the user's and the site's, again in that precedence.

To add a setting, give it a field in `Settings`, a parser in `_PARSERS`, and a flag in
`cli/options.py`.
"""

import codecs
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from hangwatch.agent.layout import DISABLE_VARIABLE, PHASES
from hangwatch.model.settings import (
    ACTIONS,
    COLLECTIVES,
    EVERY_PHASE,
    MAX_RESTARTS,
    SHELL_HOOKS,
    Settings,
    Timeout,
)
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.secret import SECRET_VARIABLE
from hangwatch.runtime.stderr import say
from hangwatch.runtime.words import suggestion

MAX_FILE_BYTES = 64 * 1024
SITE_FILE, SITE_FILE_VARIABLE = "/etc/hangwatch/config.toml", "HANGWATCH_SITE_CONFIG"
_PREFIX = "HANGWATCH_"
_OTHER_VARIABLES = (SECRET_VARIABLE, DISABLE_VARIABLE, SITE_FILE_VARIABLE)
_Entry = tuple[str, str, object]  # where a value was given, the setting's name, and the value
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_DURATION = re.compile(rf"(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s?)?", re.ASCII)
_COMMA_IN_NUMBER = re.compile(r"(?:^|,)\s*(\w+\s*=\s*)?(\d+)((?:,\d+)+)([^,]*)", re.ASCII)
# Kubernetes sets such variables in every pod for each Service, whose name may begin with hangwatch.
_SERVICE_LINK = re.compile(r"_SERVICE_HOST$|_PORT(_|$)")
_SHORTEST_S, _LONGEST_S = 1, 365 * 86400


def parse_duration(value: object) -> Timeout:
    """Return the seconds in a text such as `90` or `1h30m`, or else "auto" or "off"."""
    text = "".join(str(value).lower().split())
    if text == "auto":
        return "auto"
    if text == "off":
        return "off"
    match = _DURATION.fullmatch(text) if 0 < len(text) < 40 else None
    if match is None:
        raise ValueError(f"{value!r} is no duration; write 90, 90s, 10m, 1h30m, auto or off")
    hours, minutes, seconds = (float(part or 0) for part in match.groups())
    total = hours * 3600 + minutes * 60 + seconds
    if not _SHORTEST_S <= total <= _LONGEST_S:
        raise ValueError(f"{value!r} is out of range; give from 1 second to 1 year, or off")
    return total


def _timeouts(value: object) -> dict[str, Timeout]:
    """Parse a TOML table, a list of `[PHASE=]DURATION`, or such entries joined by commas.

    A tuple holds the values of a repeated flag, of which a later one overrides an earlier one.
    """
    if isinstance(value, tuple):
        return {phase: limit for item in value for phase, limit in _timeouts(item).items()}
    pairs: list[tuple[str, object]] = []
    if isinstance(value, dict):
        pairs += value.items()
    else:
        for item in value if isinstance(value, list) else [value]:
            for entry in _entries(str(item)):
                phase, _, length = entry.rpartition("=")
                pairs.append((phase or EVERY_PHASE, length))
    found: dict[str, object] = {}
    for name, duration in pairs:
        phase = name.strip().lower()
        if phase not in (*PHASES, EVERY_PHASE):
            raise ValueError(f"{name!r} is no phase; {suggestion(phase, PHASES)}")
        if phase in found:
            whose = "every phase" if phase == EVERY_PHASE else phase
            raise ValueError(
                f"{value!r} gives {whose} two timeouts, {found[phase]} and {duration}; "
                "keep one, or give each its own phase, as in train=90s,data=10m"
            )
        found[phase] = duration
    return {phase: parse_duration(duration) for phase, duration in found.items()}


def _entries(text: str) -> list[str]:
    """Split a list of timeouts at its commas, and refuse a comma that is inside a number."""
    for match in _COMMA_IN_NUMBER.finditer(text):
        phase, whole, rest, unit = match.groups()
        # `data=600,90` is a phase's timeout and then every other phase's, but `data=1,5m` is not.
        if phase and len(whole) > 1 and rest.count(",") == 1 and not rest.startswith(",0"):
            continue
        if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", whole + rest):
            cause, meant = "a thousands separator", whole + rest.replace(",", "")
        elif re.fullmatch(r",\d{1,2}", rest) or (whole == "0" and rest.count(",") == 1):
            cause, meant = "a decimal comma", whole + rest.replace(",", ".")
        else:
            continue
        raise ValueError(
            f"{text!r} seems to have {cause}, but a comma begins another timeout here; "
            f"write {phase or ''}{meant}{unit}"
        )
    return text.strip().strip(",").split(",")


def _choice(noun: str, choices: tuple[str, ...]) -> Callable[[object], str]:
    def parse(value: object) -> str:
        word = str(value).strip().lower()
        if word not in choices:
            raise ValueError(f"{value!r} is no {noun}; {suggestion(word, choices)}")
        return word

    return parse


def _text(complaint: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if not isinstance(value, str) or not value.strip() or "\0" in value:
            raise ValueError(f"{value!r} is no {complaint}")
        return value

    return parse


def _switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ValueError(f"{value!r} is neither true nor false; write one of them")
    return word in ("true", "1", "yes", "on")


def _on_or_off(value: object) -> bool:
    try:
        return _switch(value)
    except ValueError:
        raise ValueError(f"{value!r} is neither on nor off; write one of them") from None


def _history(value: object) -> str | None:
    try:
        return None if _switch(value) else "off"
    except ValueError:
        return _text("folder's name; give a path, or off")(value)


def _restarts(value: object) -> int:
    text = str(value).strip()
    if not re.fullmatch("[0-9]{1,4}", text) or int(text) > MAX_RESTARTS:
        raise ValueError(f"{value!r} is no number of restarts; give 0 to {MAX_RESTARTS}")
    return int(text)


def _url(value: object) -> str:
    """Check a webhook's URL. It is a secret, so the error does not repeat it."""
    url = str(value).strip()
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not re.fullmatch("[!-~]+", url):
        raise ValueError("that is no URL; give one that begins with https:// or http://")
    return url


def _coordinator(value: object) -> tuple[str, int | None]:
    host, port = split_address(str(value).strip())
    number = int(port) if re.fullmatch("[0-9]{1,5}", port) else 0
    if not re.fullmatch(r"[\w.:%-]{1,253}", host) or (port and not 0 < number < 65536):
        raise ValueError(f"{value!r} is no address; write HOST, HOST:PORT or [IPV6]:PORT")
    return host, number or None


def _metrics(value: object) -> tuple[str, int]:
    text = str(value).strip().removeprefix(":")
    try:
        host, port = _coordinator(f"127.0.0.1:{text}" if text.isdecimal() else text)
    except ValueError:
        port = None
    if port is None:
        raise ValueError(f"{value!r} is no port; write PORT, HOST:PORT or [IPV6]:PORT")
    return host, port


def split_address(address: str) -> tuple[str, str]:
    """Split `HOST`, `HOST:PORT` or `[IPV6]:PORT`. A missing port is an empty string."""
    if bracketed := re.fullmatch(r"\[(.*)\](?::(.*))?", address):
        return bracketed[1], bracketed[2] or ""
    host, _, port = address.partition(":")
    return (address, "") if ":" in port else (host, port)


_PARSERS: dict[str, Callable[[Any], object]] = {
    "out": _text("folder's name; give a path"),
    "logs": _text("folder's name; give a path"),
    "report_group": _text("group; give its name in quotes"),
    "termination_log": _text("file's name; give a path"),
    "timeout": _timeouts,
    "on_hang": _choice("action", ACTIONS),
    "max_restarts": _restarts,
    "notify_command": _text("command; give one line for the shell"),
    "notify_url": _url,
    "coordinator": _coordinator,
    "shell_hooks": _choice("choice", SHELL_HOOKS),
    "collectives": _choice("choice", COLLECTIVES),
    "gpu_timing": _on_or_off,
    "quiet": _switch,
    "metrics": _metrics,
    "debug": _switch,
    "history": _history,
}


def load(
    flags: Mapping[str, object],
    environ: Mapping[str, str],
    default_files: bool = True,
    warn: Callable[[str], None] = say,
) -> Settings:
    """Return the checked settings, or raise an error that names the source of the bad value.

    `flags` maps the names of settings, and `config`, to their values. None or () means that the
    flag was not given. The `default_files` are the site's and the user's. A user cannot mend the
    site's, so a fault in it only goes to `warn`.
    """
    variables = _variables(environ)
    given = {key: value for key, value in flags.items() if value is not None and value != ()}
    path = given.pop("config", variables.pop("config", None))
    entries: list[_Entry] = []
    if default_files:
        try:
            entries += _site_file(environ.get(SITE_FILE_VARIABLE) or SITE_FILE)
        except HangwatchError as error:
            warn(f"the site's settings are ignored: {error}")
        entries += _user_file(environ)
    entries += [] if path is None else _file(str(path))
    entries += [(_PREFIX + key.upper(), key, value) for key, value in variables.items()]
    entries += [("--" + key.replace("_", "-"), key, value) for key, value in given.items()]
    return _parse(entries)


def _site_file(path: str) -> list[_Entry]:
    """Return the entries of the site's file, once it is clear that no job can fail over them."""
    if path == os.devnull or (path == SITE_FILE and _is_absent(path)):
        return []
    if os.path.exists(path) and not os.path.isfile(path):  # Reading a pipe could block.
        raise HangwatchError(f"{path} is not a regular file")
    entries = list(_file(path))
    chosen = _parse(entries)
    if chosen.out is not None:
        raise HangwatchError(f"{path}: out would put all jobs into one folder; set logs instead")
    if chosen.on_hang == "requeue":
        raise HangwatchError(f"{path}: on_hang: only some jobs can be requeued; write kill")
    return entries


def _is_absent(path: str) -> bool:
    """Return whether there is no such file, as opposed to one in a folder that is closed to us."""
    try:
        os.lstat(path)
    except OSError as error:
        return not isinstance(error, PermissionError)
    return False


def _user_file(environ: Mapping[str, str]) -> Iterable[_Entry]:
    home = environ.get("HOME")
    folder = environ.get("XDG_CONFIG_HOME") or (home and f"{home}/.config")
    path = f"{folder}/hangwatch/config.toml"
    return _file(path) if folder and os.path.exists(path) else ()


def _parse(entries: list[_Entry]) -> Settings:
    values: dict[str, Any] = {}
    for source, key, value in entries:
        try:
            parsed = _PARSERS[key](value)
        except ValueError as error:
            raise HangwatchError(f"{source}: {error}") from None
        values[key] = {**values.get(key, {}), **parsed} if isinstance(parsed, dict) else parsed
    return Settings(**values)


def _variables(environ: Mapping[str, str]) -> dict[str, str]:
    known = {_PREFIX + key.upper(): key for key in (*_PARSERS, "config")}
    found = {}
    for name, value in environ.items():
        if name in known and value.strip():
            found[known[name]] = value
        elif "KUBERNETES_SERVICE_HOST" in environ and _SERVICE_LINK.search(name):
            continue
        elif name.startswith(_PREFIX) and name not in (*known, *_OTHER_VARIABLES):
            short = [other.removeprefix(_PREFIX) for other in (*known, *_OTHER_VARIABLES)]
            remedy = suggestion(name.removeprefix(_PREFIX), short)
            remedy = remedy.replace("did you mean ", f"did you mean {_PREFIX}")
            raise HangwatchError(f"the variable {name} is no setting; {remedy}")
    return found


def _file(path: str) -> Iterable[_Entry]:
    for name, value in _read_toml(path).items():
        key = name.lower().replace("-", "_")
        if key not in _PARSERS:
            raise HangwatchError(f"{path}: unknown key {name!r}; {suggestion(key, _PARSERS)}")
        yield f"{path}: {key}", key, value


def _read_toml(path: str) -> dict[str, object]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, RuntimeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise HangwatchError(
            f"cannot read the settings in {path}: {cause}; check the path"
        ) from None
    if len(data) > MAX_FILE_BYTES:
        raise HangwatchError(f"{path} is over 64 KiB; is it the right file?")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
        return dict(tomllib.loads(re.sub(r"\r\n?", "\n", text)))
    except UnicodeDecodeError:
        raise HangwatchError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        remedy = 'text and durations need quotes, as in timeout = "90s"'
        raise HangwatchError(f"{path} is not valid TOML: {error}; {remedy}") from None
