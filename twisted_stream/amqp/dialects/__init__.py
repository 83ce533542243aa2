"""All that differs from one broker to another."""

from twisted_stream.amqp.dialects.artemis import Artemis
from twisted_stream.amqp.dialects.generic import Dialect
from twisted_stream.amqp.dialects.rabbitmq import RabbitMq

DIALECTS: dict[str, type[Dialect]] = {"rabbitmq": RabbitMq, "artemis": Artemis, "generic": Dialect}
BY_PRODUCT = {each.traits.product: each for each in DIALECTS.values()}
PRESUMED = RabbitMq
"""A virtual host is named before the broker says who it is, and only RabbitMQ has them."""

# A message may have crossed brokers, so a copy sheds what any of them adds or obeys.
SHED_ANNOTATIONS = tuple(name for each in DIALECTS.values() for name in each.traits.annotations)
SHED_PROPERTIES = tuple(name for each in DIALECTS.values() for name in each.traits.properties)
