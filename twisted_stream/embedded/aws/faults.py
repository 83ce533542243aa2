"""Failures that a test asks for."""

from dataclasses import dataclass

from twisted_stream.embedded.aws.errors import Refusal

_DENIALS = {
    "sqs": ("AccessDeniedException", 400),
    "sns": ("AuthorizationError", 403),
    "s3": ("AccessDenied", 403),
}


@dataclass
class Fault:
    """A refusal that a test has ordered for the next few calls."""

    operation: str
    name: str | None
    code: str
    status: int | None
    times: int


def _action(operation: str) -> str:
    """The IAM action, which covers an operation and its batch form."""
    return operation.removesuffix("Batch")


class Faults:
    """The refusals and denials in force, which each call is checked against."""

    def __init__(self) -> None:
        self.for_calls: list[Fault] = []
        self.for_entries: list[Fault] = []
        self._denied: set[tuple[str, str]] = set()

    def deny(self, name: str, operation: str) -> None:
        self._denied.add((name, _action(operation)))

    def allow(self, name: str, operation: str) -> None:
        self._denied.discard((name, _action(operation)))

    def check_call(self, service: str, operation: str, name: str) -> None:
        if refusal := _take(self.for_calls, operation, name):
            raise refusal
        if (name, _action(operation)) in self._denied:
            code, status = _DENIALS[service]
            action = f"{service}:{_action(operation)}"
            text = f"User is not authorized to perform: {action} on resource: {name}"
            raise Refusal(code, text, status)

    def check_entry(self, operation: str, name: str) -> None:
        if refusal := _take(self.for_entries, operation, name):
            raise refusal


def _take(faults: list[Fault], operation: str, name: str) -> Refusal | None:
    for index, fault in enumerate(faults):
        if fault.operation in (operation, _action(operation)) and fault.name in (None, name):
            fault.times -= 1
            if not fault.times:
                del faults[index]
            return Refusal(fault.code, "A test asked for this failure.", fault.status)
    return None
