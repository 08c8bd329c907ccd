"""Who may share what."""

import os
import signal

import pytest

from benchmarks.harness.certificate import write_loopback_pem
from cacheproxy import Client
from cacheproxy._demo.bucket import SimulatedBucket
from cacheproxy._launch.running import Running
from tests.cluster.nodes import cluster_of, flags_of, free_urls, key_in, put_owned
from tests.faults.readers import attempt, metric, post, read, wrong_among
from tests.support.daemons import eventually
from tests.support.tokens import TOKEN


def cause_at(node) -> str:
    return eventually(lambda: cluster_of(node)["peers"][0]["cause"])


def test_peers_share_with_one_token_and_one_certificate(
    bucket, start_cluster, token_flag, tmp_path, monkeypatch
):
    pem = write_loopback_pem(tmp_path / "both.pem")
    node, owner = nodes = start_cluster(2, token_flag, f"--tls-cert={pem}", scheme="https")
    bodies = put_owned(bucket, owner, nodes, 4, 600_000)
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    with Client(node.url, token=TOKEN) as client:
        assert client.read_many(list(bodies)) == list(bodies.values())
    assert cluster_of(node)["fetched_bytes"] == 4 * 600_000


def test_a_peer_without_the_token_gets_nothing(bucket, start_daemon, token_flag):
    own, guarded = members = free_urls(2)
    owner = start_daemon(*flags_of(guarded, members), token_flag)
    node = start_daemon(*flags_of(own, members))
    assert not wrong_among(node, put_owned(bucket, owner, members, 4))
    assert "--token-file" in cause_at(node)
    assert cluster_of(owner)["served_bytes"] == 0


def test_a_peer_whose_certificate_is_not_trusted_is_not_asked(start_daemon, tmp_path):
    [own], [secure] = free_urls(1), free_urls(1, "https")
    pem = write_loopback_pem(tmp_path / "theirs.pem")
    start_daemon(*flags_of(secure, [own, secure]), f"--tls-cert={pem}")
    assert "SSL_CERT_FILE" in cause_at(start_daemon(*flags_of(own, [own, secure])))


def test_both_sides_allow_rules_apply(bucket, start_cluster):
    narrow, wide = nodes = start_cluster(2, own={0: ["--allow=s3://data/open/"]})
    [(at_wide, body)] = put_owned(bucket, wide, nodes, prefix="secret/").items()
    assert read(wide, at_wide) == body
    assert attempt(narrow, at_wide).status == 403

    at_narrow = put_owned(bucket, narrow, nodes, 40, prefix="secret/")
    post(wide, at_narrow)
    assert not wrong_among(wide, at_narrow)
    assert metric(narrow, "origin_requests_total") == metric(wide, "peer_served_bytes_total") == 0


@pytest.mark.parametrize("by", ["flag", "table"])
def test_daemons_that_mean_other_stores_by_a_name_never_share(bucket, start_cluster, tmp_path, by):
    with SimulatedBucket() as elsewhere:
        config = tmp_path / "config.toml"
        config.write_text(f'[buckets."s3://data"]\nendpoint = "{elsewhere.endpoint}"')
        flag = f"--s3-endpoint={elsewhere.endpoint}" if by == "flag" else f"--config={config}"
        node, owner = nodes = start_cluster(2, own={1: [flag]})
        [(url, body)] = put_owned(bucket, owner, nodes).items()
        elsewhere.put(key_in(url), b"another store's")
        assert read(owner, url) == b"another store's"
        assert read(node, url) == body
        assert cluster_of(node)["peers"][0]["other_origins"] == ["s3" if by == "flag" else url[:9]]

        # The owner refuses too, as it must for a request that was sent before its greeting came.
        node.service.cluster.links[owner.url].greeting = None
        node.request("POST", "/v1/evict", {"prefix": url})
        assert read(node, url) == body
        assert cluster_of(node)["requests"]["declined"] == 1

        # They agree on the other store.
        assert not wrong_among(node, put_owned(bucket, owner, nodes, store="gs", prefix="g/"))
        assert cluster_of(node)["requests"]["answered"] == 1


def test_a_store_on_loopback_is_another_on_each_machine(start_daemon, monkeypatch):
    one, other = members = free_urls(2)
    node = start_daemon(*flags_of(one, members))
    monkeypatch.setattr("cacheproxy._daemon.peers.cluster._this_network", lambda: "elsewhere")
    start_daemon(*flags_of(other, members))
    assert eventually(lambda: cluster_of(node)["peers"][0]["other_origins"]) == ["gs", "s3"]


def test_a_reload_that_changes_the_token_hangs_up_on_those_who_have_the_old(spawn_daemon, tmp_path):
    members, nodes = free_urls(2), []
    for at, url in enumerate(members):
        (token := tmp_path / f"token-{at}").write_text(TOKEN)
        flags = (*flags_of(url, members), f"--token-file={token}")
        nodes.append(spawn_daemon(*flags, cache_dir=tmp_path / str(at)))

    def peer_of_the_first(token):
        return Running.at(nodes[0].url, token).status["cluster"]["peers"][0]

    def change_token(at):
        (tmp_path / f"token-{at}").write_text(TOKEN + "-new")
        os.kill(nodes[at].pid, signal.SIGHUP)
        nodes[at].wait_for_line("reloaded, and changed token-file")

    eventually(lambda: peer_of_the_first(TOKEN)["state"] == "up")
    change_token(1)
    eventually(lambda: "--token-file" in peer_of_the_first(TOKEN)["cause"])
    change_token(0)
    eventually(lambda: peer_of_the_first(TOKEN + "-new")["state"] == "up")
