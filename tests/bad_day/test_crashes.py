"""Processes die: a message kills them, or somebody's `kill -9` does."""

from itertools import groupby

from tests.bad_day.cases import Artemis, Rabbit, Sqs
from tests.bad_day.replicas import Replicas
from tests.support.artemis import NO_DEAD_LETTERS
from twisted_stream.testing.conformance_harness import numbered

GOOD = numbered(20)


class Crashes:
    ordered = False

    def make_source(self):
        return self.make_queue()

    def replicas(self, queue, dead, max_attempts):
        options = {"max_attempts": max_attempts, "dead_letter": dead.name, "ordered": self.ordered}
        return Replicas(self, queue, **options)

    async def test_message_that_kills_the_process_is_dead_lettered_alone(self):
        queue, dead = self.make_source(), self.make_queue()
        self.fill(queue, [*GOOD[:10], "killer", *GOOD[10:]])
        replicas = self.replicas(queue, dead, max_attempts=3)
        await replicas.supervise(lambda: set(replicas.bodies) > set(GOOD) and self.depth(dead))
        await replicas.stop()
        await self.holds(queue, 0)
        [letter] = await self.take(dead, 1)
        self.assertEqual(letter.payload, "killer")
        self.assertIn("ran alone", letter.message.headers["x-ruststream-dead-reason"])
        self.assertLessEqual(self.counted_deaths(replicas), 6)
        self.assert_neighbours_unharmed(replicas)

    def counted_deaths(self, replicas):
        return replicas.bodies.count("killer")

    def assert_neighbours_unharmed(self, replicas):
        attempts = [attempt for text, attempt in replicas.calls if text != "killer"]
        self.assertLessEqual(max(attempts), 3, replicas.calls)
        if self.ordered or self.fifo:
            self.assertEqual(list(dict.fromkeys(replicas.bodies))[:10], GOOD[:10])
            self.assertEqual(replicas.bodies[-11:], ["killer", *GOOD[10:]])
            self.assertFalse(set(replicas.bodies[:-10]) & set(GOOD[10:]))

    async def test_one_kill_condemns_nothing_even_with_one_attempt(self):
        queue, dead = self.make_source(), self.make_queue()
        self.fill(queue, ["slow", *GOOD[:5]])
        replicas = self.replicas(queue, dead, max_attempts=1)
        process = replicas.start()
        await replicas.until(lambda: "slow" in replicas.bodies)
        process.kill()
        process.wait()
        replicas.hurry()
        await replicas.supervise(
            lambda: replicas.bodies.count("slow") > 1 and set(replicas.bodies) > set(GOOD[:5])
        )
        await replicas.stop()
        await self.holds(queue, 0)
        self.assertEqual(self.depth(dead), 0)


class Uncapped:
    async def test_with_no_cap_the_killer_stays_and_those_behind_it_run(self):
        queue, sent = self.make_strict_queue(), []
        self.fill(queue, ["killer"])

        def five_arrive():
            if len(sent) < 35:
                sent.extend(numbered(len(sent) + 5)[-5:])
                self.fill(queue, sent[-5:])

        replicas = Replicas(self, queue)
        await replicas.supervise(lambda: len(set(replicas.bodies)) == 36, five_arrive)
        deaths = replicas.bodies.count("killer")
        await replicas.supervise(lambda: replicas.bodies.count("killer") > deaths)


class ClassicTests(Crashes, Rabbit):
    queue_type = "classic"


class QuorumTests(Crashes, Uncapped, Rabbit):
    def make_strict_queue(self):
        queue = self.make_queue()
        # As the default limit of 20, but reached sooner.
        self.set_policy(queue, {"delivery-limit": 4})
        return queue


class OrderedQuorumTests(Crashes, Rabbit):
    ordered = True

    def make_source(self):
        return self.make_queue("quorum", {"x-delivery-limit": -1})

    async def test_next_process_does_not_condemn_a_neighbour_of_the_culprit(self):
        queue, dead = self.make_source(), self.make_queue()
        self.fill(queue, ["killer", "slow", *GOOD])
        replicas = self.replicas(queue, dead, max_attempts=3)
        await replicas.supervise(lambda: "slow" in replicas.bodies and self.depth(dead))
        replicas.started[-1].process.kill()
        replicas.started[-1].process.wait()
        replicas.hurry()
        await replicas.supervise(lambda: set(replicas.bodies) > set(GOOD))
        await replicas.stop()
        self.assertEqual((self.depth(dead), replicas.bodies.count("slow")), (1, 2))


class ArtemisTests(Crashes, Uncapped, Artemis):
    patience = 110

    def counted_deaths(self, replicas):
        # Artemis counts only some lost connections, and the rest repeat an attempt.
        return len(list(groupby(attempt for text, attempt in replicas.calls if text == "killer")))

    def make_source(self):
        return self.make_queue(NO_DEAD_LETTERS)

    make_strict_queue = make_source


class StandardSqsTests(Crashes, Sqs):
    pass


class FifoTests(Crashes, Sqs):
    fifo = True
