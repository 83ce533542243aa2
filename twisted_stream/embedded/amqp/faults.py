"""The faults that a test has asked of the broker."""

from collections import Counter
from random import Random


class Trigger:
    """Fires once for each time it was armed, for one address or (`None`) for any."""

    def __init__(self) -> None:
        self._armed: Counter[str | None] = Counter()

    def arm(self, address: str | None) -> None:
        self._armed[address] += 1

    def fires(self, address: str) -> bool:
        for key in (address, None):
            if self._armed.get(key):
                self._armed[key] -= 1
                return True
        return False


class Faults:
    """The faults in force."""

    def __init__(self) -> None:
        self.publishes = Trigger()
        self.settlements = Trigger()
        self.duplicates = Trigger()
        self.shufflers: dict[str, Random] = {}
        self.without_credit: set[str] = set()
        self.refusals: dict[str, str] = {}
