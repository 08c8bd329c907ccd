"""The model of one daemon on each of three nodes, with kills, freezes and differing member lists.

Each node is held to its own bounds: what it has learned, its own jobs, and the TTL.
"""

import itertools
from collections import Counter
from contextlib import ExitStack

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from cacheproxy._daemon.policy.placement import STRIPE_BYTES
from tests.cluster.nodes import cluster_of, frozen
from tests.faults.test_model import URLS, Model, sizes, starts, urls

nodes = st.integers(0, 2)


class Node(Model):
    def __init__(self, everyone, *arguments):
        super().__init__(*arguments)
        self.everyone = everyone

    def note_version(self, url, version):
        for node in self.everyone:
            Model.note_version(node, url, version)


class ClusterModel(RuleBasedStateMachine):
    def __init__(self, bucket, start_daemon, clock, disk, requests):
        super().__init__()
        self.requests, self.nodes, seeds = requests, [], itertools.count()

        def start(*flags, **options):
            return start_daemon(*flags, "--peers=auto", **options)

        for _ in range(3):
            self.nodes.append(Node(self.nodes, bucket, start, clock, disk, 0))
            self.nodes[-1].seeds = seeds
        self.agree()

    def teardown(self):
        for node in self.nodes:
            self.requests.update(cluster_of(node.daemon)["requests"])
            node.teardown()

    @initialize(first=st.tuples(sizes, sizes, sizes))
    def fill_the_bucket(self, first):
        self.nodes[0].fill_the_bucket(first)

    @rule()
    def agree(self):
        for at in range(3):
            self.disagree(at, {0, 1, 2})

    @rule(at=nodes, listed=st.sets(nodes))
    def disagree(self, at, listed):
        members = [self.nodes[other].daemon.url for other in listed]
        assert self.nodes[at].daemon.request("PUT", "/v1/peers", {"members": members}).status == 200

    @rule(url=urls, size=sizes | st.sampled_from([None, STRIPE_BYTES + 10]), then=nodes)
    def overwrite(self, url, size, then):
        self.nodes[0].overwrite(url, size)
        self.nodes[then].read(url, None, False)

    @rule(at=nodes, url=urls, size=sizes | st.none())
    def write(self, at, url, size):
        self.nodes[at].write(url, size, False)
        self.nodes[at].read(url, None, False)

    @rule(at=nodes, url=urls, start=starts, fresh=st.booleans())
    def read(self, at, url, start, fresh):
        self.nodes[at].read(url, start, fresh)

    @rule(at=nodes, batch=st.lists(urls, min_size=1, max_size=4), in_place=st.booleans())
    def read_a_batch(self, at, batch, in_place):
        self.nodes[at].read_a_batch(batch, in_place)

    @rule(at=nodes, url=urls, size=sizes)
    def evict_what_was_replaced(self, at, url, size):
        self.nodes[at].overwrite(url, size)
        self.nodes[at].evict(url)
        self.nodes[at].read(url, None, False)

    @rule(at=nodes, order=st.lists(urls, min_size=1, max_size=5), warm=st.booleans())
    def prefetch(self, at, order, warm):
        self.nodes[at].prefetch("x", order, warm)

    @rule(at=nodes, share=st.sampled_from([0.6, 1.1]))
    def wait(self, at, share):
        self.nodes[at].wait(share, URLS)

    @rule(fault=st.sampled_from([503, "reset", "cut", "ignore_conditions"]))
    def trouble_the_origin(self, fault):
        self.nodes[0].trouble_the_origin(fault)

    @rule(at=nodes, how=st.sampled_from(["kill", "freeze"]), url=urls, size=sizes)
    def lose_a_node(self, at, how, url, size):
        """The others are in the middle of a read, and then read what has changed."""
        lost, others = self.nodes[at], [it for it in self.nodes if it is not self.nodes[at]]
        with ExitStack() as stack:
            others[0].begin_a_read(url)
            if how == "freeze":
                stack.enter_context(frozen(lost.daemon))
            else:
                self.requests.update(cluster_of(lost.daemon)["requests"])
                lost.stop()
                stack.callback(self.disagree, at, {0, 1, 2})
                stack.callback(lost.daemon.start)
            others[0].end_a_read(cancel=False)
            lost.overwrite(url, size)
            for node, each in itertools.product(others, URLS):
                node.read(each, None, each == url)

    @invariant()
    def the_folders_are_within_the_cap(self):
        for node in self.nodes:
            node.the_folder_is_within_the_cap()


def test_every_read_on_three_nodes_is_one_version_that_the_rules_allow(
    bucket, start_daemon, clock, disk, patience, monkeypatch
):
    patience(0.1)
    monkeypatch.setattr("cacheproxy._daemon.peers.link.TICK_S", 0.05)
    monkeypatch.setattr("cacheproxy._daemon.peers.link._LONGEST_REST_S", 0.1)
    requests = Counter()
    run_state_machine_as_test(
        lambda: ClusterModel(bucket, start_daemon, clock, disk, requests),
        settings=settings(max_examples=settings().max_examples // 8, stateful_step_count=25),
    )
    assert all(requests[result] for result in ("answered", "declined", "failed")), requests
