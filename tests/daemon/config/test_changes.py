import re

import pytest

from cacheproxy import InvalidRequestError
from cacheproxy._daemon.config.changes import RELOADABLE, applicable
from cacheproxy._daemon.config.table import SETTINGS
from tests.support.daemons import settings_from
from tests.support.programs import ROOT


def test_a_port_that_stays_beyond_loopback_keeps_its_token(token_flag):
    old = settings_from("--listen=0.0.0.0:8470", token_flag)
    with pytest.raises(InvalidRequestError, match="token is needed while listen"):
        applicable(old, settings_from("--listen=127.0.0.1:8470"), ())


def test_the_manual_names_the_settings_that_need_a_restart():
    section = (ROOT / "docs/settings.md").read_text().split("## Reloading")[1].split("##")[0]
    fixed = {name for name in SETTINGS if not name.endswith(("listen", "endpoint"))} - RELOADABLE
    assert set(re.findall(r"`--([\w-]+)`", section)) == fixed
    assert RELOADABLE.issubset(SETTINGS)
