"""What `status` and `doctor` say of the peers."""

from cacheproxy._cli import main
from tests.cluster.nodes import put_owned, states
from tests.faults.readers import wrong_among
from tests.support.daemons import eventually


def test_status_and_doctor_show_the_peers_and_where_bytes_came_from(bucket, start_cluster, capsys):
    node, owner, dead = nodes = start_cluster(3)
    own, shared = put_owned(bucket, node, nodes, 1), put_owned(bucket, owner, nodes, 2)
    for _ in range(2):
        assert not wrong_among(node, own | shared)
        node.settle()
    dead.stop()
    eventually(lambda: states(node)[dead.url] == "down")

    assert main(["status", f"--proxy={node.url}", "--interval=0.01"]) == 0
    status = capsys.readouterr().out
    assert "3 kB from the disk, 2 kB from peers, 1 kB from the origin; 0 B to peers" in status
    assert main(["doctor", f"--proxy={node.url}", "--read-time=0.2", "s3://data/"]) == 0
    for text in (status, " ".join(capsys.readouterr().out.split())):
        assert "1 up" in text
        assert f"this one is {node.url}" in text
        assert f"{dead.url} is down: " in text
    scraped = node.metrics()
    assert [scraped.total("cacheproxy_peers", state=state) for state in ("up", "down")] == [1, 1]
