"""The outbox, its relay and the inbox under faults, on PostgreSQL and RabbitMQ."""
