"""Reads the node's network interfaces, and finds the one that NCCL or gloo is told to use."""

import ipaddress
import socket
from collections.abc import Mapping
from typing import NamedTuple

import psutil

from hangwatch.model.connections import GLOO_VARIABLE, NCCL_VARIABLE, LinkState, Offer


class Interface(NamedTuple):
    """One network interface."""

    addresses: tuple[str, ...]
    problem: LinkState | None = None


def read() -> dict[str, Interface]:
    """Return the interfaces by name, in the order in which NCCL and gloo see them."""
    stats, found = psutil.net_if_stats(), {}
    for name, entries in psutil.net_if_addrs().items():
        addresses = tuple(
            entry.address.partition("%")[0]
            for entry in entries
            if entry.family in (socket.AF_INET, socket.AF_INET6)
        )
        problem: LinkState | None = None
        if name in stats and not stats[name].isup:
            problem = "no carrier" if "up" in stats[name].flags.split(",") else "down"
        found[name] = Interface(addresses, problem)
    return found


def chosen(environment: Mapping[str, str], interfaces: Mapping[str, Interface]) -> list[Offer]:
    """Return the address that each *_SOCKET_IFNAME in the environment leads to."""
    usable = [name for name, one in interfaces.items() if one.addresses and not one.problem]
    offers = []
    for variable, choose in ((NCCL_VARIABLE, _by_nccl), (GLOO_VARIABLE, _by_gloo)):
        setting = environment.get(variable, "")
        if len(setting) > 1:  # Both ignore anything shorter.
            name = choose(setting, usable)
            address = None if name is None else interfaces[name].addresses[0]
            offers.append(Offer(address, name, variable, setting))
    return offers


def candidates(interfaces: Mapping[str, Interface]) -> dict[str, str]:
    """Return the interfaces that other nodes might reach, each with its first address."""
    return {
        name: one.addresses[0]
        for name, one in interfaces.items()
        if one.addresses and not one.problem
        if not (first := ipaddress.ip_address(one.addresses[0])).is_loopback
        if not first.is_link_local
    }


def _by_nccl(setting: str, usable: list[str]) -> str | None:
    """NCCL takes a list of prefixes. A leading `^` excludes them, and `=` makes them exact."""
    excludes, rest = setting.startswith("^"), setting.removeprefix("^")
    names = tuple(filter(None, rest.removeprefix("=").split(",")))
    for name in usable:
        listed = name in names if rest.startswith("=") else name.startswith(names)
        if listed != excludes:
            return name
    return None


def _by_gloo(setting: str, usable: list[str]) -> str | None:
    """Gloo takes exact names, and needs every one of them."""
    names = setting.removesuffix(",").split(",")
    return names[0] if set(names) <= set(usable) else None
