"""Message ids that are cheap to make, and never repeat."""

import os
from collections.abc import Iterator
from itertools import count
from random import Random, SystemRandom
from weakref import WeakSet

ID_SIZE = 32


class Ids:
    """A random prefix and a serial, in hex. A forked child draws a new prefix."""

    source: Iterator[bytes]

    def __init__(self, random: Random) -> None:
        self.renew(random)
        _living.add(self)

    def renew(self, random: Random) -> None:
        self.source = map((b"%020x%%012x" % random.getrandbits(80)).__mod__, count())


def _renew_all() -> None:
    for ids in _living:
        ids.renew(SystemRandom())


_living: WeakSet[Ids] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
