"""AWS's refusals: their codes, statuses and legacy names."""

_STATUSES = {
    "AuthorizationError": 403,
    "ExpiredToken": 403,
    "ExpiredTokenException": 403,
    "InternalError": 500,
    "InternalFailure": 500,
    "InvalidClientTokenId": 403,
    "InvalidSecurity": 403,
    "NotFound": 404,
    "OverLimit": 403,
    "PurgeQueueInProgress": 403,
    "ReceiptHandleIsInvalid": 404,
    "RequestEntityTooLarge": 413,
    "RequestThrottled": 403,
    "ServiceUnavailable": 503,
    "SignatureDoesNotMatch": 403,
    "SlowDown": 503,
    "Throttled": 429,
}

_LEGACY_CODES = {
    "AccessDeniedException": "AccessDenied",
    "KmsThrottled": "KMS.ThrottlingException",
    "QueueDoesNotExist": "AWS.SimpleQueueService.NonExistentQueue",
    "QueueNameExists": "QueueAlreadyExists",
} | {
    code: f"AWS.SimpleQueueService.{code}"
    for code in (
        "BatchEntryIdsNotDistinct",
        "BatchRequestTooLong",
        "EmptyBatchRequest",
        "InvalidBatchEntryId",
        "MessageNotInflight",
        "PurgeQueueInProgress",
        "QueueDeletedRecently",
        "TooManyEntriesInBatchRequest",
        "UnsupportedOperation",
    )
}


class Refusal(ValueError):
    """A call, or one entry of a batch, that AWS would answer with an error."""

    def __init__(self, code: str, message: str, status: int | None = None) -> None:
        super().__init__(f"{code}: {message}")
        self.code = code
        self.message = message
        self.status = status or _STATUSES.get(code, 400)

    @property
    def sender_fault(self) -> bool:
        return self.status < 500

    @property
    def blame(self) -> str:
        return "Sender" if self.sender_fault else "Receiver"

    @property
    def legacy_code(self) -> str:
        """What SQS puts in the ``x-amzn-query-error`` header."""
        return _LEGACY_CODES.get(self.code, self.code)


def missing(parameter: str) -> Refusal:
    return Refusal("MissingParameter", f"The request must contain the parameter {parameter}.")


def invalid_value(parameter: str, reason: str) -> Refusal:
    """SQS's error for a bad parameter."""
    message = f"Value for parameter {parameter} is invalid. Reason: {reason}."
    return Refusal("InvalidParameterValue", message)


def invalid_parameter(parameter: str, reason: str) -> Refusal:
    """SNS's error for a bad parameter."""
    return Refusal("InvalidParameter", f"Invalid parameter: {parameter} Reason: {reason}")


def check_range(parameter: str, value: int | None, low: int, high: int) -> None:
    if value is not None and not low <= value <= high:
        raise invalid_value(parameter, f"Must be between {low} and {high}, not {value}")
