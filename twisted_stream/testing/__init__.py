"""Tools for testing an app with no broker, socket or reactor."""

from twisted_stream.testing.app import TestApp
from twisted_stream.testing.publisher import RecordingPublisher

__all__ = ["RecordingPublisher", "TestApp"]
