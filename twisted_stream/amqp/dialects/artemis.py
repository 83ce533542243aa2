"""Apache Artemis, which the embedded broker plays too."""

from twisted_stream.amqp.dialects.generic import Dialect, Traits


class Artemis(Dialect):
    """The JMS mapping's routes, on a broker that always schedules."""

    traits = Traits(
        title="Artemis",
        product="apache-activemq-artemis",
        schedules=True,
        annotations=("x-opt-ORIG", "x-opt-ingress-time"),
        # It would take a copy that kept this for a duplicate, and discard it.
        properties=("_AMQ_DUPL_ID",),
    )
