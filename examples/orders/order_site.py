"""The web site: PUT, DELETE and GET /orders/ID, and the service's status under /status."""

from collections.abc import Coroutine
from typing import Any

import msgspec
import order_store
from order_app import ORDERS, Cancelled, Placed
from twisted.internet.defer import Deferred
from twisted.logger import Logger
from twisted.python.failure import Failure
from twisted.web.resource import Resource
from twisted.web.server import NOT_DONE_YET, Site

from twisted_stream import StreamService
from twisted_stream.ops import status_resource

_log = Logger()


class Orders(Resource):
    isLeaf = True

    def __init__(self, service: StreamService) -> None:
        Resource.__init__(self)
        self._service = service

    def render(self, request: Any) -> Any:
        if not _order_id(request):
            request.setResponseCode(404)
            request.setHeader("content-type", "application/json")
            return b'{"status":"an order is at /orders/ID"}'
        return Resource.render(self, request)

    def render_PUT(self, request: Any) -> int:
        return _respond(request, self._place(_order_id(request), request.content.read()))

    def render_DELETE(self, request: Any) -> int:
        return _respond(request, self._submit(Cancelled(_order_id(request))))

    def render_GET(self, request: Any) -> int:
        return _respond(request, self._look_up(_order_id(request)))

    async def _place(self, order_id: str, body: bytes) -> tuple[int, str]:
        try:
            fields = msgspec.json.decode(body, type=dict)
            order = msgspec.convert({**fields, "order_id": order_id}, Placed)
        except msgspec.DecodeError as error:
            return 400, str(error)
        return await self._submit(order)

    async def _submit(self, event: Placed | Cancelled) -> tuple[int, str]:
        # Answer only once the broker has the event, so that "accepted" is true.
        await self._service.publish(ORDERS, event, timeout=5)
        return 202, "accepted"

    async def _look_up(self, order_id: str) -> tuple[int, str]:
        await self._service.ready()
        status = await self._service.state.runWithConnection(order_store.status, order_id)
        return (200, status) if status else (404, "unknown")


def _order_id(request: Any) -> str:
    return b"/".join(request.postpath).decode(errors="replace")


def _respond(request: Any, work: Coroutine[Any, Any, tuple[int, str]]) -> int:
    def failed(failure: Failure) -> tuple[int, str]:
        _log.failure("a request failed", failure)
        return 503, "try again"

    def answer(result: tuple[int, str]) -> None:
        if not gone.called:
            request.setResponseCode(result[0])
            request.setHeader("content-type", "application/json")
            request.write(msgspec.json.encode({"status": result[1]}))
            request.finish()

    gone = request.notifyFinish().addErrback(lambda _: None)
    Deferred.fromCoroutine(work).addErrback(failed).addCallback(answer)
    return NOT_DONE_YET


def site(service: StreamService) -> Site:
    root: Any = Resource()
    root.putChild(b"orders", Orders(service))
    root.putChild(b"status", status_resource(service))
    return Site(root)
