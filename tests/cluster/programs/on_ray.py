"""A Ray cluster of two nodes, each of which starts its own daemon and trains."""

import json
import sys

import ray
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import cacheproxy

folder, port, *urls = sys.argv[1:]


@ray.remote
class Trainer:
    def start(self):
        host = ray.util.get_node_ip_address()
        # On machines of their own, the nodes would need neither an address nor a folder.
        cacheproxy.start(f"http://{host}:{port}", peers="auto", cache_dir=f"{folder}/{host}")

    def train(self, rank):
        from tests.cluster.programs.train import train

        return train(urls, rank, 2)


cluster = Cluster()
try:
    for host in ("127.0.0.1", "127.0.0.2"):
        cluster.add_node(node_ip_address=host, include_dashboard=False)
    ray.init(cluster.address, log_to_driver=False)
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes()]
    trainers = [Trainer.options(scheduling_strategy=place).remote() for place in places]
    ray.get([trainer.start.remote() for trainer in trainers])
    for seen in ray.get([trainer.train.remote(rank) for rank, trainer in enumerate(trainers)]):
        print(json.dumps(seen))
finally:
    ray.shutdown()
    cluster.shutdown()
