"""Short phrases for places, calls, groups and waits, which many sentences share."""

import re
from collections.abc import Sequence

from hangwatch.diagnosis.reading import place
from hangwatch.model import Call, Channel, Frame, Location
from hangwatch.model.reasons import PendingCall, WaitChain
from hangwatch.model.suspects import Fate, NumberedCall, ProcessRole, RayName
from hangwatch.runtime import words

_DTYPES = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}


def where(frame: Frame | Location) -> str:
    """Return a place such as `train.py:71`."""
    file, line = frame.location if isinstance(frame, Frame) else frame
    return file if line is None else f"{file}:{line}"


def at(frame: Frame | Location | None) -> str:
    """Return ` at train.py:71`, or nothing if the place is unknown."""
    return f" at {where(frame)}" if frame else ""


def signature(call: Call) -> str:
    """Return a call with its arguments: `all_reduce f32[64] max`, `broadcast i64[1] root 0`."""
    parts = [call.op]
    if call.dtype is not None:
        dtype = re.sub(r"^[a-z]+(?=\d)", lambda kind: _DTYPES.get(kind[0], kind[0]), call.dtype)
        parts.append(dtype if call.elements is None else f"{dtype}[{call.elements}]")
    if call.flaw is not None:
        parts.append(f"({call.flaw})")
    if call.reduce_op not in (None, "sum"):
        parts.append(str(call.reduce_op))
    if call.root is not None:
        parts.append(f"{ {'send': 'to', 'recv': 'from'}.get(call.op, 'root') } {call.root}")
    return " ".join(parts)


def group_name(channel: Channel) -> str:
    """Name a group by its description, and by its members if other groups may share that."""
    if channel.label == "default":
        return 'group "default"'
    mesh = channel.label.removeprefix("mesh_")
    name = f'mesh dimension "{mesh}"' if mesh != channel.label else f'group "{channel.label}"'
    return f"{name} [{words.ranges(channel.members)}]" if channel.kind == "group" else name


def of_group(channel: Channel) -> str:
    """Return ` in group "tp" [0-3]`, or nothing for the default group."""
    return "" if channel.label == "default" else f" in {group_name(channel)}"


def call_name(wait: PendingCall, with_arguments: bool = False) -> str:
    """Return a name such as `all_reduce #412`, with its group unless that is the default one."""
    if wait.channel.kind in ("init", "setup"):
        return "init_process_group" if wait.channel.kind == "init" else wait.op or "new_group"
    op = "call" if wait.op is None else wait.op
    if wait.channel.kind == "pair":
        number = f" #{wait.seq}" if wait.numbered else ""
        return f"{op}{number} {'to' if op == 'send' else 'from'} rank {wait.laggards[0]}"
    if with_arguments and wait.call is not None and wait.channel.kind == "group":
        op = signature(wait.call)
    return f"{op} #{wait.seq}{of_group(wait.channel)}"


def numbered_name(numbered: NumberedCall) -> str:
    """Return a name such as `all_reduce f32[64] #412`, with its group if that is a collective's."""
    channel, call = numbered.channel, numbered.call
    if channel.kind in ("init", "setup"):
        return call.op if call else "a rendezvous"
    group = of_group(channel) if channel.kind == "group" else ""
    return f"{signature(call) if call else 'call'} #{numbered.seq}{group}"


def thread_name(name: str | None) -> str:
    """Return `the main thread`, `thread saver`, or `another thread` if its name is unknown."""
    if name is None:
        return "the main thread"
    return f"thread {name}" if name else "another thread"


def in_thread(call: Call | None) -> str:
    """Return ` in thread saver`, or nothing for a call of the main thread."""
    return f" in {thread_name(call.thread)}" if call and call.thread is not None else ""


def made_at(call: Call | None) -> str:
    """Return ` at train.py:71` and the thread for a call, or as much of that as is known."""
    return at(place(call.site)) + in_thread(call) if call else ""


def call_origin(call: Call) -> list[str]:
    """Return a call's line and, unless it is the main one, its thread, for the cell of a table."""
    frame = place(call.site)
    thread = [] if call.thread is None else [thread_name(call.thread)]
    return [*([where(frame)] if frame else []), *thread]


def who_waits(chain: WaitChain) -> str:
    """Return the end of a headline, such as `; ranks 0-1 wait for it in all_reduce #412`."""
    if not chain.ranks:
        return ""
    subject = words.ranks(chain.ranks, *(("waited",) if chain.ended else ("waits", "wait")))
    text = f"; {subject} for {'it' if chain.awaited == 1 else 'them'}"
    return f"{text} in {call_name(chain.only_call)}" if chain.only_call else text


def wait_lines(chain: WaitChain) -> list[str]:
    """Return a sentence for each of the waits that lead to the suspects."""
    lines = []
    for wait in chain.calls:
        issued = words.ranks(wait.waiters, f"called {call_name(wait, with_arguments=True)}")
        absent = words.ranks(wait.laggards, "has not", "have not")
        lines.append(words.sentence(f"{issued}{made_at(wait.call)}; {absent}"))
    return lines + ([f"{chain.more} more waits follow from these."] if chain.more else [])


def ended(fate: Fate) -> str:
    """Return how a rank ended, as it follows `rank 2` in a headline."""
    killed = "" if fate.signal is None else f"died of {words.signal_name(fate.signal)}"
    if fate.how == "raised":
        return f"raised {fate.name}{at(fate.at)}"
    if fate.how == "killed":
        return f"{killed}{at(fate.at)}"
    if fate.how == "unknown":
        return "died" if fate.status is None else f"exited with status {fate.status}"
    after = f", then {killed}" if killed else ""
    if fate.how == "returned":
        return f"left its script{f' with status {fate.status}' if fate.status else ''}{after}"
    return f"called {fate.name}({fate.status}){at(fate.at)}{after}"


def ray_title(name: RayName) -> str:
    """Return `driver`, `task score`, `actor Rollout`, or with its own name `actor Rollout "a"`."""
    return " ".join(filter(None, (name.kind, name.name, name.label and f'"{name.label}"')))


def ray_name(name: RayName) -> str:
    """Return a process's name for a sentence: `the driver`, or `rank 1 (actor Learner)`."""
    return ray_names([name])


def ray_names(names: Sequence[RayName]) -> str:
    """Return the names of several processes, with those that are alike counted together."""
    alike: dict[tuple[str, str, bool], list[RayName]] = {}
    for name in names:
        alike.setdefault((name.kind, name.name, name.rank is None), []).append(name)
    parts = []
    for first, *rest in alike.values():
        title = f"{first.kind}s {first.name}".rstrip() if rest else ray_title(first)
        if ranks := [one.rank for one in (first, *rest) if one.rank is not None]:
            parts.append(words.ranks(ranks, "" if first.kind == "driver" else f"({title})"))
        else:
            parts.append(
                f"{len(rest) + 1} {title}"
                if rest
                else title.replace("driver", "the driver", first.kind == "driver")
            )
    shown = parts if len(parts) <= 3 else [*parts[:2], f"{len(parts) - 2} more"]
    return " and ".join(filter(None, (", ".join(shown[:-1]), shown[-1])))


def process_name(role: ProcessRole, name: str) -> str:
    """Return `rank`, `loader worker`, `worker`, or for another child its name: `child ffmpeg`."""
    return f"child {name}" if role == "child" else role
