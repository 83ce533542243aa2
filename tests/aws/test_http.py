"""The HTTP client, against answers that servers and proxies really give."""

from twisted.internet.defer import succeed
from twisted.internet.error import ConnectionDone, ConnectionLost
from twisted.internet.task import Clock
from twisted.internet.testing import StringTransport
from twisted.python.failure import Failure
from twisted.trial.unittest import SynchronousTestCase

from twisted_stream.aws import http
from twisted_stream.aws.transport import IDLE_TIMEOUT, Pool

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi"


class Asker:
    connection = None

    def __init__(self):
        self.told = []

    def answered(self, code, headers, body):
        self.told.append((code, bytes(body)))

    def disconnected(self, reason):
        self.told.append(reason)


class PoolTests(SynchronousTestCase):
    def setUp(self):
        self.clock, self.connections = Clock(), []
        self.pool = Pool(self.clock, self, b"POST / HTTP/1.1\r\n")

    def connect(self, factory):
        self.connections.append(factory.buildProtocol(None))
        self.connections[-1].makeConnection(StringTransport())
        return succeed(self.connections[-1])

    def ask(self, *answer, end=None):
        asker = Asker()
        self.pool.post(b"host: a\r\n", b"body", asker)
        for data in answer:
            asker.connection.dataReceived(data)
        if end:
            asker.connection.connectionLost(Failure(end()))
        return asker.told

    def test_a_request_is_whole_and_its_connection_is_used_again(self):
        self.assertEqual(self.ask(OK) + self.ask(OK), [(200, b"hi")] * 2)
        [connection] = self.connections
        request = b"POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 4\r\n\r\nbody"
        self.assertEqual(connection.transport.value(), request * 2)

    def test_an_answer_may_be_cut_anywhere(self):
        chunked = (
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nh\r\n1\r\ni\r\n0\r\n\r\n"
        )
        for answer in (OK, chunked, b"HTTP/1.1 100 Continue\r\n\r\n" + OK):
            for cut in range(1, len(answer)):
                self.assertEqual(self.ask(answer[:cut], answer[cut:]), [(200, b"hi")])
        self.assertEqual(len(self.connections), 1)

    def test_an_answer_with_no_length_ends_at_a_clean_close(self):
        answer = b"HTTP/1.0 502 Bad Gateway\r\n\r\nno way"
        self.assertEqual(self.ask(answer, end=ConnectionDone), [(502, b"no way")])
        self.assertIn("ConnectionLost", *self.ask(answer, end=ConnectionLost))

    def test_a_short_answer_is_a_failure(self):
        self.assertIn("ConnectionDone", *self.ask(OK[:-1], end=ConnectionDone))

    def test_a_connection_that_will_close_is_not_used_again(self):
        self.ask(OK.replace(b"OK\r\n", b"OK\r\nConnection: close\r\n"))
        self.ask(OK)
        self.assertEqual([each.transport.disconnected for each in self.connections], [True, False])

    def test_junk_a_second_answer_and_a_flood_each_end_the_connection(self):
        self.patch(http, "MAX_RESPONSE", 1000)
        for answer in (b"SSH-2.0\r\n", OK + OK, b"HTTP/1.1 200 OK\r\n\r\n" + bytes(1000)):
            self.assertIn("not HTTP as expected", *self.ask(answer))
        self.assertEqual([each.transport.disconnected for each in self.connections], [True] * 3)

    def test_bytes_on_an_idle_connection_answer_nobody(self):
        self.ask(OK)
        self.connections[0].dataReceived(b"HTTP/1.1 408 Timeout\r\nContent-Length: 0\r\n\r\n")
        self.assertEqual((self.ask(OK), len(self.connections)), ([(200, b"hi")], 2))

    def test_an_idle_connection_is_closed_in_time(self):
        self.ask(OK)
        self.clock.advance(IDLE_TIMEOUT / 2)
        self.ask(OK)
        self.clock.advance(IDLE_TIMEOUT / 2)
        self.assertFalse(self.connections[0].transport.disconnected)
        self.clock.advance(IDLE_TIMEOUT / 2)
        self.assertTrue(self.connections[0].transport.disconnected)
        self.assertEqual(self.clock.getDelayedCalls(), [])
