"""RabbitMQ's management node: HTTP-like requests over a pair of links."""

from typing import Any
from urllib.parse import quote

import proton

from twisted_stream.amqp.connection import ANSWER_TIMEOUT
from twisted_stream.amqp.dialects.management import LOOKUP_TIMEOUT, Conversation
from twisted_stream.amqp.links import Link, Session, Terminus
from twisted_stream.errors import AccessDenied, BrokerError, NotFound, Refused, Unavailable
from twisted_stream.plumbing.logs import printable

_NODE = Terminus("/management")


class Conflict(Unavailable):
    """It exists with other arguments. If somebody declared it just now, a look will find it."""


_ERRORS: dict[int, type[BrokerError]] = {
    400: Refused,
    403: AccessDenied,
    404: NotFound,
    409: Conflict,
}


class Management(Conversation):
    """Asks about queues, and declares them and their exchanges."""

    silence = "RabbitMQ does not answer management requests; it may be in a memory or disk alarm"

    async def request(self, method: str, path: str, body: Any = None) -> Any:
        """Return the answer's body, or raise by its status."""
        request = proton.Message(body, subject=method, address=path, reply_to="$me")
        answer = await self._exchange(
            request, LOOKUP_TIMEOUT if method == "GET" else ANSWER_TIMEOUT
        )
        status = int(answer.subject)
        if status >= 300:
            detail = printable(answer.body)[:300]
            raise _ERRORS.get(status, Unavailable)(f"{method} {path}: {status} {detail}")
        return answer.body

    async def bind(self, exchange: str, queue: str, key: str = "", **arguments: Any) -> None:
        binding = {"source": exchange, "binding_key": key, "destination_queue": queue}
        await self.request("POST", "/bindings", {**binding, "arguments": arguments})

    def _new_link(self, session: Session | None, *, receiver: bool) -> Link:
        name = f"management-{self._asked}"
        link = self._connection.new_link(_NODE, receiver=receiver, session=session, name=name)
        endpoint = link.endpoint
        _NODE.write(endpoint.target if receiver else endpoint.source)
        endpoint.snd_settle_mode = proton.Link.SND_SETTLED
        endpoint.properties = {proton.symbol("paired"): True}
        return link


def queue_path(name: str) -> str:
    return f"/queues/{quote(name, safe='')}"


def exchange_path(*name_and_key: str) -> str:
    return "/exchanges/" + "/".join(quote(part, safe="") for part in name_and_key)
