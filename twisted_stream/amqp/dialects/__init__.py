"""All that differs from one broker to another."""

from twisted_stream.amqp.dialects.artemis import Artemis
from twisted_stream.amqp.dialects.classic import Classic
from twisted_stream.amqp.dialects.generic import Dialect
from twisted_stream.amqp.dialects.rabbitmq import RabbitMq

DIALECTS: dict[str, type[Dialect]] = {
    "rabbitmq": RabbitMq,
    "artemis": Artemis,
    "classic": Classic,
    "generic": Dialect,
}
BY_PRODUCT = {each.traits.product: each for each in DIALECTS.values()}
PRESUMED = RabbitMq
"""A virtual host is named before the broker says who it is, and only RabbitMQ has them."""

# A message may have crossed brokers, so a copy sheds what any of them adds or obeys.
_ALL = [each.traits for each in DIALECTS.values()]
SHED_ANNOTATIONS = frozenset(name for each in _ALL for name in each.annotations)
SHED_GROUPS = tuple(name for name in SHED_ANNOTATIONS if name.endswith("-"))
SHED_PROPERTIES = frozenset(name for each in _ALL for name in each.properties)

# Nor does a message say which broker marked it.
ADDRESSES = tuple(filter(None, (each.address_annotation for each in _ALL)))
SUBJECTS = tuple(filter(None, (each.subject_annotation for each in _ALL)))
NOT_HEADERS = SHED_ANNOTATIONS.union(SUBJECTS)
RESERVED = ("x-opt-", *SHED_GROUPS)
