"""Brokers of several processes, all on loopback. Every method blocks."""

import shutil
import tempfile

from tests.support.artemis import Artemis
from tests.support.rabbitmq import RabbitMQ

_STORES = ("bindings", "journal", "paging", "large-messages")
_PRIMARY = "<primary><failover-on-shutdown>true</failover-on-shutdown></primary>"
_BACKUP = (
    "<backup><allow-failback>false</allow-failback>"
    "<failover-on-shutdown>true</failover-on-shutdown></backup>"
)


class RabbitCluster:
    """Three `nodes`. Call `start()` and `close()`."""

    def __init__(self):
        first = RabbitMQ()
        self.nodes = [first, RabbitMQ(beside=first), RabbitMQ(beside=first)]
        self._is_formed = False
        for node in self.nodes[1:]:
            node.configure("cluster_formation.peer_discovery_backend = classic_config")
            for number, peer in enumerate([first, node], 1):
                node.configure(f"cluster_formation.classic_config.nodes.{number} = {peer.node}")

    def start(self):
        """Start the nodes that are down: together, since none comes back without a majority."""
        if not self._is_formed:
            self.nodes[0].start()
            self._is_formed = True
        for wait in (False, True):
            for node in self.nodes:
                node.start(wait)

    def close(self):
        for node in reversed(self.nodes):
            node.close()


class ArtemisPair:
    """A primary and its backup on a shared store. Only the `active` one listens."""

    def __init__(self):
        self._store = store = tempfile.mkdtemp(prefix="artemis-store-")
        folders = "".join(f"<{n}-directory>{store}/{n}</{n}-directory>" for n in _STORES)
        self.nodes = [
            Artemis(config=f"{folders}<ha-policy><shared-store>{role}</shared-store></ha-policy>")
            for role in (_PRIMARY, _BACKUP)
        ]
        self.active, self._standby = self.nodes

    def start(self):
        self.active.start()
        self._standby.start(wait=False)

    def fail_over(self):
        """Kill the active one. Once the other has taken over, it comes back as the standby."""
        self.active.kill()
        self.active, self._standby = self._standby, self.active
        self.active.wait_until_active()
        self._standby.start(wait=False)

    def close(self):
        for node in self.nodes:
            node.close()
        shutil.rmtree(self._store, ignore_errors=True)
