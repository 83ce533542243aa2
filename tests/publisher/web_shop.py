"""A WSGI and an ASGI application that publish each request's path."""

import os

from twisted_stream import Publisher

publisher = Publisher.from_config("shop.toml")
if os.environ.get("PUBLISH_AT_IMPORT"):
    publisher.publish("orders", "imported")


def wsgi(environ, start_response):
    publisher.publish("orders", environ["PATH_INFO"])
    start_response("200 OK", [])
    return [b""]


async def asgi(scope, receive, send):
    await publisher.publish_async("orders", scope["path"])
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body"})
