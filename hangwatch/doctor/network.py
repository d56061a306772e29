"""Checks that NCCL and gloo would find the network interface that they are told to use."""

import ipaddress
from collections.abc import Iterator, Mapping

from hangwatch.doctor import CheckResult
from hangwatch.probes import interfaces


def check(environment: Mapping[str, str]) -> Iterator[CheckResult]:
    """Yield a result for each *_SOCKET_IFNAME that is set, or else one for the interfaces."""
    try:
        present = interfaces.read()
    except OSError as error:
        yield CheckResult("unknown", f"the interfaces cannot be listed: {error}")
        return
    usable = ", ".join(f"{name} ({at})" for name, at in interfaces.candidates(present).items())
    offers = interfaces.chosen(environment, present)
    if not offers:
        yield CheckResult("ok", usable) if usable else CheckResult("absent", "only the loopback")
    choice = f"choose from {usable}" if usable else "only the loopback is up"
    for offer in offers:
        setting = f"{offer.variable}={offer.setting}"
        if offer.address is None:
            yield CheckResult("broken", f"{setting} matches no usable interface; {choice}")
        elif ipaddress.ip_address(offer.address).is_loopback:
            yield CheckResult("limited", f"{setting} leads to no other node; {choice}")
        else:
            yield CheckResult("ok", f"{setting} chooses {offer.interface} ({offer.address})")
