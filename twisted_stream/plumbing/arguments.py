"""Checks for the values of command-line options."""

from argparse import ArgumentTypeError


def some_text(text: str) -> str:
    if not text:
        raise ArgumentTypeError("must not be empty")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ArgumentTypeError("must be UTF-8 text") from None
    return text
