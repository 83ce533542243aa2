"""Publishing from a program that does not run Twisted."""

from twisted_stream.publisher.front import Publisher

__all__ = ["Publisher"]
