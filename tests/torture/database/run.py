"""One run: transactions go from writers to consumers while faults strike, and are audited."""

from collections import Counter
from dataclasses import dataclass
from random import Random

from twisted.internet.threads import deferToThread

from tests.support import servers
from tests.support.postgres import Postgres
from tests.support.waiting import eventually
from tests.torture.conditions import ORDERED
from tests.torture.database.books import ENDED, TABLES, Audit, Change, audit, doomed
from tests.torture.database.crew import FAULTS, Crew
from tests.torture.fleet import PATIENCE, together
from tests.torture.ledger import HANDLED, Findings
from tests.torture.ordeal import combine
from tests.torture.targets import opened
from twisted_stream.sql.schema import OUTBOX, POSTGRESQL


@dataclass
class Report:
    audit: Audit
    rollbacks: int
    repeats: int
    """Deliveries of a message that a consumer had committed already."""
    waves: list[list[str]]
    problems: list[str]

    @property
    def findings(self):
        """As a ledger's are: a duplicate is a second effect, and there are no delays."""
        found = self.audit
        return Findings(
            found.commits, found.lost, len(found.doubled), 0, [], 0, [], found.inversions
        )


async def run(folder, *, transactions, seed, rounds=1, only=None, inbox=True):
    """Each fault strikes ``rounds`` times, or each of those in ``only``.

    The seed decides the rollbacks and the faults; their timing is the machine's.
    """
    random, rollbacks = Random(f"{seed} database"), doomed(transactions, seed)
    waves = combine(list(only or FAULTS) * rounds, FAULTS, random)
    with servers.needed():
        postgres = Postgres()
    with postgres:
        _query(postgres, POSTGRESQL.tables() + TABLES)
        async with opened("quorum", {ORDERED}, folder) as broker:
            setup = {"transactions": transactions, "seed": seed, "inbox": inbox}
            crew = Crew(broker, postgres, folder, url=postgres.url(), **setup)
            try:
                await crew.start()
                for index, wave in enumerate(waves):
                    share = range(*(transactions * n // len(waves) for n in (index, index + 1)))
                    await _strike(crew, wave, share, rollbacks, random)
                await _drain(crew)
                await crew.stop()
            finally:
                crew.close()
        commits = {number for (number,) in _query(postgres, "select number from commits")}
        effects = _query(postgres, "select number, key, version from effects order by place")
    found = audit(commits, [Change(*row) for row in effects])
    problems = crew.problems + found.problems
    ended, handled = (_counts(crew.ledger, event) for event in (ENDED, HANDLED))
    if odd := sorted(commits ^ (set(range(transactions)) - rollbacks)):
        problems.append(f"{len(odd)} transactions did not end as planned: {odd[:10]}")
    repeats = handled.total() - len(handled)
    return Report(found, len(rollbacks & ended.keys()), repeats, waves, problems)


async def _strike(crew, wave, share, rollbacks, random):
    """Write a share of the transactions through a wave."""
    ledger = crew.ledger
    for number in share:
        ledger.confirm(number, ENDED, *([] if number in rollbacks else [HANDLED]))
    mark = share[int(len(share) * random.uniform(0.1, 0.3))]
    # Half is kept back, so that the faults find work however quick the writers are.
    crew.allow(share[len(share) // 2])
    await crew.until(lambda ledger: (ENDED, mark) in ledger.events, PATIENCE)
    crew.allow(share.stop)
    await together(FAULTS[name].strike(crew, Random(random.random())) for name in wave)
    # So that the next wave finds every part at work, and not still recovering.
    await crew.settle()


async def _drain(crew):
    """Let every repeat arrive, or a double effect could go unseen."""

    async def is_empty():
        rows = await deferToThread(_query, crew.postgres, f"select 1 from {OUTBOX} limit 1")
        return not (rows or await crew.target.left())

    try:
        await eventually(is_empty, PATIENCE, 0.2)
    except AssertionError:
        crew.problems.append("messages stayed in the outbox or the queue")


def _counts(ledger, event):
    ledger.catch_up()
    return Counter({number: n for (each, number), n in ledger.events.items() if each == event})


def _query(postgres, sql):
    with postgres.connect() as connection:
        cursor = connection.execute(sql)
        return cursor.description and cursor.fetchall()
