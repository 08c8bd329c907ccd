"""Where the members come from."""

import pytest

from cacheproxy._daemon.peers import members
from cacheproxy._protocol.errors import InvalidRequestError, StartupError
from tests.cluster.nodes import all_up, cluster_of, flags_of, free_urls, states
from tests.faults.readers import put_many, wrong_among
from tests.support.daemons import eventually, settings_from


def start_at(start_daemon, hosts, *flags):
    """Daemons with one port, as on several machines."""
    port = free_urls(1)[0].rpartition(":")[2]
    flags = [flag.replace("PORT", port) for flag in flags]
    return [start_daemon(f"--listen={host}:{port}", *flags) for host in hosts]


def assert_they_share(bucket, nodes):
    bodies = put_many(bucket, 12)
    for node in nodes:
        assert not wrong_among(node, bodies)
    assert bucket.count("get") == len(bodies)


def test_a_daemon_finds_its_own_entry_under_another_name(bucket, start_daemon):
    urls = free_urls(2)
    names = [url.replace("127.0.0.1", "localhost") for url in urls]
    nodes = [start_daemon(*flags_of(url, names)) for url in urls]
    for node, own, other in zip(nodes, names, reversed(names), strict=True):
        eventually(lambda: states(node) == {other: "up"})  # noqa: B023
        assert cluster_of(node)["name"] == own
    assert_they_share(bucket, nodes)


def test_members_follow_a_dns_name_and_outlast_its_failure(bucket, start_daemon, monkeypatch):
    hosts, asked = ["127.0.0.1", "127.0.0.2"], []

    async def addresses_of(name, port):
        asked.append(name)
        if not hosts:
            raise OSError("no answer")
        return list(hosts)

    monkeypatch.setattr(members, "addresses_of", addresses_of)
    monkeypatch.setattr("cacheproxy._daemon.peers.cluster._LOOK_UP_EVERY_S", 0.02)
    nodes = start_at(start_daemon, [*hosts, "127.0.0.3"], "--peers=dns:cache.ml.svc:PORT")
    all_up(nodes[:2])
    hosts.append("127.0.0.3")
    all_up(nodes)
    eventually(lambda: cluster_of(nodes[2])["name"])
    assert_they_share(bucket, nodes)

    del hosts[1]
    eventually(lambda: list(states(nodes[0])) == [nodes[2].url])
    hosts.clear()
    before = len(asked)
    eventually(lambda: len(asked) > before + 9)
    assert list(states(nodes[0])) == [nodes[2].url]
    assert set(asked) == {"cache.ml.svc"}


async def test_a_name_is_looked_up_by_the_systems_resolver():
    assert "127.0.0.1" in await members.addresses_of("localhost", 8470)


def test_auto_takes_slurms_nodes(bucket, start_daemon, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NODELIST", "127.0.0.[1-2]")
    all_up(nodes := start_at(start_daemon, ["127.0.0.1", "127.0.0.2"], "--peers=auto"))
    assert_they_share(bucket, nodes)


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("gpu7", "gpu7"),
        ("gpu[08-10,20],login", "gpu08 gpu09 gpu10 gpu20 login"),
        ("n[9-10]", "n9 n10"),
        ("r[1-2]-n[1,3].ib", "r1-n1.ib r1-n3.ib r2-n1.ib r2-n3.ib"),
    ],
)
def test_slurms_lists_are_expanded(text, hosts):
    assert members.slurm_hosts({"SLURM_JOB_NODELIST": text}) == hosts.split()


@pytest.mark.parametrize("text", ["gpu[1-", "a b", "n[1-999999999]", "n[1-999][1-999][1-999]"])
def test_a_list_that_is_not_slurms_is_refused(text):
    with pytest.raises(StartupError, match="SLURM_JOB_NODELIST"):
        members.slurm_hosts({"SLURM_JOB_NODELIST": text})


@pytest.mark.parametrize(
    "value", ["", "node1:8470", "http://a", "http://a:0", "http://a:1/x", "dns:a", "dns:a:70000"]
)
def test_a_malformed_list_is_refused(value):
    with pytest.raises(InvalidRequestError, match="--peers cannot be"):
        settings_from(f"--peers={value}")


def test_with_peers_and_a_token_the_daemon_listens_beyond_loopback(token_flag):
    assert str(settings_from("--peers=auto", token_flag).listen) == "0.0.0.0:8470"
    assert settings_from("--peers=auto").listen.is_loopback
    assert settings_from(token_flag).listen.is_loopback
    with pytest.raises(InvalidRequestError, match="needs a token"):
        settings_from("--peers=auto", "--listen=0.0.0.0:8470")


def test_peers_beyond_loopback_need_the_token(start_daemon, monkeypatch):
    # Should the refusal fail, nothing is dialled.
    monkeypatch.setattr("cacheproxy._daemon.peers.cluster.Link", None)
    with pytest.raises(StartupError, match="--token-file"):
        start_daemon("--peers=http://one.invalid:8470,http://two.invalid:8470")


def test_only_a_daemon_with_auto_is_told_its_members(start_daemon):
    [own] = free_urls(1)
    for flags, status in (([], 404), (flags_of(own, [own]), 409), (["--peers=auto"], 200)):
        daemon = start_daemon(*flags)
        assert daemon.request("PUT", "/v1/peers", {"members": [daemon.url]}).status == status
    assert daemon.request("PUT", "/v1/peers", {"members": ["ftp://x:1"]}).status == 400
    assert daemon.get("/v1/peers/link").status == 400
