"""The status pages of several workers, as if they were one service."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

from twisted.internet.defer import gatherResults
from twisted.web.server import Request

from twisted_stream.ops import http
from twisted_stream.ops.http_server import HttpServer
from twisted_stream.ops.workers.worker import Worker


class CombinedPages:
    """Asks the workers at each request, so that an unwatched service pays nothing."""

    def __init__(self, workers: Mapping[str, Worker | None], phase: Callable[[], str]) -> None:
        self._workers = workers
        self._phase = phase
        self._sums = None
        if find_spec("prometheus_client"):
            from twisted_stream.ops.workers.sums import Sums

            self._sums = Sums()

    def server(
        self, reactor: Any, listen: str, on_error: Callable[[Exception], None]
    ) -> HttpServer:
        pages: dict[str, http.Page] = {
            "healthz": lambda _: http.health(self._phase()),
            "readyz": self._readiness,
            "metrics": self._metrics,
            "asyncapi.json": self._asyncapi,
        }
        return HttpServer(reactor, listen, http.pages_resource(pages), on_error)

    def retire(self, worker: Worker) -> None:
        if self._sums is not None:
            self._sums.retire(worker.latest.get("metrics", []))

    async def _ask(self, question: str) -> dict[str, Any]:
        """The answers that came in time, by worker."""
        workers = [] if self._phase() == "draining" else list(filter(None, self._workers.values()))
        answered = await gatherResults([worker.ask(question) for worker in workers])
        return {
            it.role: it.latest[question] for it, ok in zip(workers, answered, strict=True) if ok
        }

    async def _readiness(self, request: Request) -> http.Answer:
        statuses = await self._ask("status")
        silent = "draining" if self._phase() == "draining" else "it is starting, or does not answer"
        problems = {
            role: silent
            if role not in statuses
            else None
            if statuses[role]["ready"]
            else "not ready"
            for role in self._workers
        }
        # One worker's account stands for all, and the one with most to say comes first.
        worst: dict[str, Any] = min(
            statuses.values(), key=lambda it: (it["ready"], not it["holding_back"]), default={}
        )
        ready = self._phase() != "draining" and not any(problems.values())
        return http.readiness(
            {**worst, "ready": ready, "phase": self._phase(), "workers": problems}
        )

    async def _metrics(self, request: Request) -> http.Answer:
        if self._sums is None:
            return http.NO_PROMETHEUS
        complete = len(await self._ask("metrics")) == len(self._workers)
        living = [it.latest.get("metrics", []) for it in self._workers.values() if it]
        return 200, *self._sums.scrape(living, complete, http.accepted(request))

    async def _asyncapi(self, request: Request) -> http.Answer:
        for document in (await self._ask("asyncapi")).values():
            return http.json_answer(200, document)
        return http.json_answer(503, {"error": "no worker is running"})
