"""AMQP 1.0 brokers: RabbitMQ 4, Artemis, and others that follow the JMS mapping."""

from twisted_stream.amqp.address import DEFAULT_CREDIT, AmqpAddress, Settle
from twisted_stream.amqp.broker import AmqpBroker

__all__ = ["DEFAULT_CREDIT", "AmqpAddress", "AmqpBroker", "Settle"]
