"""AWS's errors, sorted by what a caller can do about them."""

from twisted_stream.errors import (
    AccessDenied,
    BrokerError,
    NotFound,
    Refused,
    ServiceStopped,
    Unavailable,
)
from twisted_stream.plumbing.logs import printable

_LONGEST_DETAIL = 400


class AwsError(BrokerError):
    """``operation`` failed on the queue or topic ``resource``.

    ``code`` is AWS's, or ``Timeout``, ``ConnectionFailed``, ``MalformedResponse``,
    ``NoCredentials`` or ``Stopped`` where AWS gave none. ``request_id`` is what AWS's support asks
    for, where AWS answered.
    """

    def __init__(
        self,
        operation: str,
        resource: str,
        code: str,
        detail: str = "",
        request_id: str | None = None,
    ) -> None:
        more = f": {detail[:_LONGEST_DETAIL]}" if detail else ""
        more += f" (request {request_id[:100]})" if request_id else ""
        super().__init__(printable(f'{operation} on "{resource}" failed with {code}{more}'))
        self.operation = operation
        self.resource = resource
        self.code = code
        self.detail = detail
        self.request_id = request_id


class AwsUnavailable(AwsError, Unavailable):
    """A throttle, a server's fault, a lost connection or a timeout."""


class AwsNotFound(AwsError, NotFound):
    """No such queue or topic."""


class AwsAccessDenied(AwsError, AccessDenied):
    """The credentials are wrong, or may not do this."""

    @property
    def lacks_permission(self) -> bool:
        """Whether AWS knows the credentials, and it is only this action that they may not take."""
        return self.code in _NOT_PERMITTED


class AwsRefused(AwsError, Refused):
    """The request is wrong, and would be again."""


class AwsStopped(AwsError, ServiceStopped):
    """The broker was stopped first."""


def stopped(operation: str, resource: str) -> AwsError:
    return AwsStopped(operation, resource, "Stopped", "the service has stopped")


EXPIRED_CREDENTIALS = frozenset({"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"})
STALE_CREDENTIALS = EXPIRED_CREDENTIALS | {
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "InvalidToken",
    "UnrecognizedClientException",
}
"""Fresh credentials may cure these."""

SKEWED = frozenset({"RequestExpired", "RequestInTheFuture", "RequestTimeTooSkewed"})
MAYBE_SKEWED = SKEWED | {"SignatureDoesNotMatch", "InvalidSignatureException"}
"""The right time may cure these."""

_RETRYABLE = SKEWED | {
    "ConcurrentAccess",
    "InternalError",
    "InternalFailure",
    "KMSThrottling",
    "KmsThrottled",
    "PurgeQueueInProgress",
    "QueueDeletedRecently",
    "RequestThrottled",
    "RequestTimeout",
    "RequestTimeoutException",
    "ServiceUnavailable",
    "Throttled",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
}
_MISSING = frozenset({"NonExistentQueue", "NotFound", "QueueDoesNotExist"})
_NOT_PERMITTED = frozenset({"AccessDenied", "AccessDeniedException", "AuthorizationError"})
_DENIED = {
    *_NOT_PERMITTED,
    *STALE_CREDENTIALS,
    *MAYBE_SKEWED,
    "InvalidSecurity",
    "KMSAccessDenied",
    "KmsAccessDenied",
}


def short_code(code: str) -> str:
    """``code`` without a namespace (``com.amazonaws.sqs#``) or a legacy, dotted prefix."""
    return code.rpartition("#")[2].rpartition(".")[2]


def classify(
    operation: str,
    resource: str,
    code: str,
    detail: str,
    status: int,
    request_id: str | None = None,
) -> AwsError:
    """The error for AWS's ``code``. The code outranks the status: SQS throttles with a 403."""
    code = short_code(code)
    kind: type[AwsError]
    if code == "OverLimit":
        # Messages in flight come down by themselves; a policy's size does not.
        kind = AwsUnavailable if operation == "ReceiveMessage" else AwsRefused
    elif code in _RETRYABLE or status >= 500 or status in (408, 429):
        kind = AwsUnavailable
    elif code in _MISSING:
        kind = AwsNotFound
    elif code in _DENIED or status in (401, 403):
        kind = AwsAccessDenied
    else:
        kind = AwsRefused
    return kind(operation, resource, code, detail, request_id)
