"""Gives a running daemon new settings. All that can fail comes first, and changes nothing."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from cacheproxy._daemon.app import describe_origins
from cacheproxy._daemon.config.changes import applicable, differences, mixed, table_name
from cacheproxy._daemon.config.table import Settings
from cacheproxy._daemon.logs import log_to_stderr
from cacheproxy._daemon.origin.registry import located, moved_origins
from cacheproxy._daemon.server.context import Context
from cacheproxy._daemon.tls import Certificate
from cacheproxy._protocol.errors import CacheProxyError
from cacheproxy._protocol.urls import STORES

log = logging.getLogger(__name__)


class Reloader:
    def __init__(self, context: Context, settings: Settings, read: Callable[[], Settings]) -> None:
        # Those in force.
        self.settings = replace(settings, service=context.service.settings)
        self._context = context
        self._read = read
        # A client may still send an old one, which is as unfit for the log.
        self._tokens = {settings.token}

    async def reload(self) -> str:
        """One at a time. Returns what it logged last."""
        outcome = self._context.last_reload
        try:
            changed, outcome.not_applied = await self._apply()
        except Exception as error:
            outcome.error, is_ours = str(error), not isinstance(error, CacheProxyError)
            log.error("%s", said := f"keeping the old settings: {error}", exc_info=is_ours)
        else:
            outcome.error = None
            log.info("%s", said := f"reloaded, and changed {', '.join(changed) or 'no setting'}")
            if outcome.not_applied:
                said = f"only a restart can change {', '.join(outcome.not_applied)}"
                log.warning("%s", said)
        outcome.count += 1
        return said

    async def _apply(self) -> tuple[list[str], list[str]]:
        """The names of what has changed, and of what could not."""
        context, service, old = self._context, self._context.service, self.settings
        wanted = await asyncio.to_thread(self._read_and_locate)
        stores = moved_origins(old.service, wanted.service).intersection(STORES)
        # A bucket that loses its table goes to where its store stays.
        buckets = moved_origins(old.service, applicable(old, wanted, stores).service)
        origin_access = await asyncio.to_thread(describe_origins, wanted.service)
        certificate = None
        if wanted.tls_cert is not None:
            certificate = await asyncio.to_thread(Certificate, wanted.tls_cert, wanted.tls_key)
        # One bucket's bytes must all be of one endpoint. So there is no await from here until the
        # service has the settings.
        unmoved = stores | (buckets - await service.unused_buckets(buckets))
        new = applicable(old, wanted, unmoved)
        changed, refused = differences(old, new), differences(new, wanted)
        for name in sorted(unmoved):
            if table_name(name) in refused:
                refused.remove(table_name(name))
            refused.append(f"the endpoint of {name}")

        service.reconfigure(new.service)
        self.settings = replace(new, service=service.settings)
        context.guards.reconfigure(new.token, new.allow_hosts)
        if service.cluster is not None:
            service.cluster.reconfigure(new.token, new.tls_cert)
        if context.certificate is not None and certificate is not None:
            context.certificate.replace_by(certificate)
        self._tokens.add(new.token)
        log_to_stderr(new.log_level, new.log_format, *self._tokens)
        _update_descriptions(context.origin_access, origin_access, unmoved)
        return changed, refused

    def _read_and_locate(self) -> Settings:
        wanted, ports = self._read(), self.settings.service.origin.own_ports
        return replace(wanted, service=located(wanted.service.with_own_ports(ports)))


def _update_descriptions(shown: dict[str, Any], wanted: dict[str, Any], unmoved: set[str]) -> None:
    shown["buckets"] = mixed(shown["buckets"], wanted["buckets"], unmoved)
    if unmoved.isdisjoint(STORES):
        shown.update({store: wanted[store] for store in STORES})
