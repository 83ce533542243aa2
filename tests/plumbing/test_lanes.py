from hypothesis import given, settings
from hypothesis import strategies as st
from twisted.trial.unittest import SynchronousTestCase

from twisted_stream.plumbing.lanes import NO_LANE, Lanes

KEYS = ["a", "b", "c", NO_LANE]


class Model:
    """One list of (key, number, weight), and the keys in the order of their turns."""

    def __init__(self):
        self.items, self.turns, self.busy = [], [], set()

    def of(self, key):
        return [item for item in self.items if item[0] == key]

    def tidy(self):
        """A key has a turn while it has items and is not busy; a new one goes last."""
        due = [key for key in KEYS if self.of(key) and key not in self.busy]
        self.turns = [key for key in dict.fromkeys(self.turns + due) if key in due]

    def take(self, most, fits):
        taken = []
        for key in self.turns:
            for item in self.of(key):
                if len(taken) == most or (taken and fits and not fits(taken, item)):
                    if key in self.busy:
                        break
                    return taken
                taken.append(item)
                self.items.remove(item)
                self.busy |= {key} - {NO_LANE}
        return taken


def is_light(taken, item):
    return sum(weight for _, _, weight in [*taken, item]) <= 6


keys = st.sampled_from(KEYS)
adds = st.tuples(st.just("add"), keys, st.integers(0, 7))
steps = st.one_of(
    adds,
    st.tuples(st.just("take"), st.sampled_from([None, is_light]), st.integers(0, 5)),
    st.tuples(st.sampled_from(["unblock", "put_back"]), keys, st.none()),
    st.tuples(st.just("empty"), st.lists(keys, unique=True, max_size=2), st.none()),
)


class LanesTests(SynchronousTestCase):
    @settings(derandomize=True, database=None, deadline=None, max_examples=150)
    @given(st.lists(adds, max_size=20), st.lists(steps, min_size=20, max_size=60))
    def test_agrees_with_a_plain_list(self, backlog, history):
        lanes, model, out = Lanes(), Model(), []
        for number, (step, what, amount) in enumerate(backlog + history):
            if step == "add":
                model.items.append((what, number, amount))
                lanes.add(what, model.items[-1])
            elif step == "take":
                taken = lanes.take(amount, what)
                self.assertEqual(taken, model.take(amount, what))
                out += taken
            elif step == "empty":
                removed = lanes.empty(lanes.by_key[key] for key in what if key in lanes.by_key)
                self.assertEqual(removed, [item for key in what for item in model.of(key)])
                model.items = [item for item in model.items if item not in removed]
            elif what in model.busy:
                own = [item for item in out if item[0] == what]
                out = [item for item in out if item not in own]
                if step == "put_back":
                    lanes.put_back(lanes.by_key[what], own)
                    model.items[:0] = own
                else:
                    lanes.unblock(lanes.by_key[what])
                    model.busy.remove(what)
            model.tidy()
            self.assertEqual([lane.key for lane in lanes.ready], model.turns)
            self.assertEqual(set(lanes.by_key), {*model.turns, *model.busy})
            self.assertEqual(lanes.waiting, len(model.items))
            self.assertEqual(lanes.unblocked, sum(len(model.of(key)) for key in model.turns))
