"""Asking the broker for a fault. A name is the address of a queue or a topic."""

from random import Random

from twisted_stream.embedded.amqp.broker import Broker
from twisted_stream.embedded.amqp.connection import AmqpConnection


class FaultControls:
    """The part of `AmqpServer` that injects faults."""

    _broker: Broker
    _connections: dict[AmqpConnection, None]

    def fail_next_publish(self, name: str | None = None) -> None:
        """Settle the next transfer as `rejected`, and do not store it."""
        self._broker.faults.publishes.arm(name)

    def fail_next_settle(self, name: str | None = None) -> None:
        """Drop the connection instead of applying the next disposition."""
        self._broker.faults.settlements.arm(name)

    def duplicate_next(self, name: str) -> None:
        """Deliver the next message from `name` twice."""
        self._broker.faults.duplicates.arm(name)

    def shuffle(self, name: str, seed: int) -> None:
        """From now on, deliver from `name` in a random order that `seed` decides."""
        self._broker.faults.shufflers[name] = Random(seed)
        for queue in self._broker.queues_at(name):
            queue.rerank()

    def detach_receivers(self, name: str) -> None:
        """Detach every receiver of `name` with an error. Connections and subscriptions stay."""
        for connection in self._connections:
            connection.detach_receivers(name)
        self._broker.dispatch()

    def time_out_consumers(self, name: str) -> None:
        """Take back what is unsettled, as RabbitMQ 4.3 does at its consumer timeout.

        A consumer gets no more until it has answered each of those with `accepted`.
        """
        for connection in self._connections:
            connection.take_back(name)
        self._broker.dispatch()

    def withhold_credit(self, name: str, on: bool = True) -> None:
        """Take back the credit of those who publish to `name`, and grant none while `on`."""
        if on:
            self._broker.faults.without_credit.add(name)
        else:
            self._broker.faults.without_credit.discard(name)
        for connection in self._connections:
            connection.adjust_credit()
        self._broker.dispatch()

    def refuse(self, name: str, condition: str) -> None:
        """Refuse new links to or from `name` with `condition`, such as `amqp:not-found`."""
        self._broker.faults.refusals[name] = condition

    def allow(self, name: str) -> None:
        """Undo `refuse`."""
        self._broker.faults.refusals.pop(name, None)
