"""The account as an HTTP site."""

from urllib.parse import unquote
from xml.sax.saxutils import escape

from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.web import http
from twisted.web.resource import Resource
from twisted.web.server import NOT_DONE_YET, Request, Site

from twisted_stream.embedded.aws.errors import Refusal
from twisted_stream.embedded.aws.messages import new_id
from twisted_stream.embedded.aws.operations import Operations
from twisted_stream.embedded.aws.protocols import JsonProtocol, QueryProtocol, Reply
from twisted_stream.embedded.aws.s3 import S3

# Room for the largest batch with every byte escaped.
_MAX_REQUEST_BYTES = 8 * 1024 * 1024


class QuietSite(Site):
    """No access log and no idle timeout, and so none of the timers that those need."""

    def __init__(self, operations: Operations, s3: S3, clock: IReactorTime) -> None:
        super().__init__(  # type: ignore[no-untyped-call]
            _Endpoint(operations, s3, clock),
            timeout=None,
            reactor=clock,
            parsePOSTFormSubmission=False,
        )
        self.noisy = False

    def startFactory(self) -> None:
        pass

    def stopFactory(self) -> None:
        pass

    def log(self, request: http.Request) -> None:
        pass


class _Endpoint(Resource):
    """Turns each HTTP request into an operation, in the protocol that it came in."""

    isLeaf = True

    def __init__(self, operations: Operations, s3: S3, clock: IReactorTime) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._operations = operations
        self._s3 = s3
        self._clock = clock

    def render_POST(self, request: Request) -> bytes | int:
        request_id = new_id()
        request.setHeader("x-amzn-requestid", request_id)
        target = _header(request, b"x-amz-target")
        protocol = JsonProtocol(target) if target else QueryProtocol(request_id)
        scheme = "https" if request.isSecure() else "http"
        origin = f"{scheme}://{_header(request, b'host') or 'localhost'}"
        try:
            parameters = protocol.parse(_body(request))
            answer = self._operations.perform(
                protocol.service, protocol.operation, parameters, origin
            )
        except Refusal as refusal:
            return self._begin(request, protocol.failure(refusal))
        if not isinstance(answer, Deferred):
            return self._begin(request, protocol.success(answer))
        request.notifyFinish().addErrback(lambda _: answer.cancel())
        answer.addCallbacks(
            lambda result: self._finish(request, protocol.success(result)),
            lambda failure: failure.trap(CancelledError),
        )
        return NOT_DONE_YET

    def render_GET(self, request: Request) -> bytes:
        assert request.content is not None
        bucket, _, key = unquote(request.path[1:]).partition("/")
        request.setHeader("x-amz-request-id", new_id())
        try:
            content = self._s3.perform(request.method.decode(), bucket, key, request.content.read())
        except Refusal as refusal:
            fields = (
                f"<Code>{escape(refusal.code)}</Code><Message>{escape(refusal.message)}</Message>"
            )
            body = f"<Error>{fields}</Error>".encode()
            return self._begin(request, Reply(refusal.status, {"content-type": "text/xml"}, body))
        status = 204 if request.method == b"DELETE" else 200
        return self._begin(request, Reply(status, {"content-type": "binary/octet-stream"}, content))

    render_PUT = render_DELETE = render_GET

    def _begin(self, request: Request, reply: Reply) -> bytes:
        request.setResponseCode(reply.status)
        request.setHeader("date", http.datetimeToString(self._clock.seconds()))
        request.setHeader("content-length", str(len(reply.body)))
        for name, value in reply.headers.items():
            request.setHeader(name, value)
        return reply.body

    def _finish(self, request: Request, reply: Reply) -> None:
        request.write(self._begin(request, reply))
        request.finish()


def _header(request: Request, name: bytes) -> str:
    return (request.getHeader(name) or b"").decode("latin-1")


def _body(request: Request) -> bytes:
    assert request.content is not None
    body: bytes = request.content.read(_MAX_REQUEST_BYTES + 1)
    if len(body) > _MAX_REQUEST_BYTES:
        raise Refusal("RequestEntityTooLarge", f"A request is at most {_MAX_REQUEST_BYTES} bytes.")
    return body
