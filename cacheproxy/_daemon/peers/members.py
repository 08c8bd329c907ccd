"""The list of members, from whatever runs the job."""

import asyncio
import re
import socket
from collections.abc import Iterator, Mapping
from itertools import islice

from cacheproxy._protocol.errors import StartupError
from cacheproxy._protocol.limits import MAX_PEERS
from cacheproxy._protocol.urls import shown

_SLURM_VARIABLES = ("SLURM_JOB_NODELIST", "SLURM_NODELIST")
_GROUP = r"\[[0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*\]"
_PATTERN = rf"(?:[\w.-]|{_GROUP})+"


def url_at(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host.lower()}:{port}"


async def addresses_of(name: str, port: int) -> list[str]:
    """As of a headless Service, which has one for each pod. Raises ``OSError``."""
    found = await asyncio.get_running_loop().getaddrinfo(name, port, type=socket.SOCK_STREAM)
    return sorted({str(address[0]) for *_, address in found})[:MAX_PEERS]


def slurm_hosts(environment: Mapping[str, str]) -> list[str]:
    """The nodes of the allocation, if any, from a list such as ``gpu[08-11,20],login``."""
    for variable in _SLURM_VARIABLES:
        if text := environment.get(variable, "").strip():
            hosts = (
                host for part in re.findall(_PATTERN, text, re.ASCII) for host in _expanded(part)
            )
            found = list(islice(hosts, MAX_PEERS + 1))
            if len(found) > MAX_PEERS or not re.fullmatch(f"{_PATTERN}(,{_PATTERN})*", text):
                raise StartupError(
                    f"{variable} is {shown(text)}, which is no list of up to {MAX_PEERS:,} hosts: "
                    "give --peers the daemons' URLs"
                )
            return found
    return []


def _expanded(pattern: str) -> Iterator[str]:
    before, bracket, rest = pattern.partition("[")
    if not bracket:
        yield pattern
        return
    group, _, after = rest.partition("]")
    for stretch in group.split(","):
        first, _, last = stretch.partition("-")
        for number in range(int(first), int(last or first) + 1)[: MAX_PEERS + 1]:
            for ending in _expanded(after):
                yield f"{before}{number:0{len(first)}}{ending}"
