"""The outbox and the inbox, on PostgreSQL and SQLite."""

from twisted_stream.sql.database import attach_database
from twisted_stream.sql.inbox import Inbox
from twisted_stream.sql.outbox import Outbox

__all__ = ["Inbox", "Outbox", "attach_database"]
