"""A first-fit scheduler. It checks resources and a gang's topology, and leaves other rules to the cache."""

import argparse
import asyncio
import contextlib
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from typing import TYPE_CHECKING, NoReturn, TypeAlias

import grpc

from ullage.cache.v1 import cache_pb2 as api
from ullage.cache.v1.basics_pb2 import Resource
from ullage.cache.v1.cache_pb2_grpc import CacheServiceStub
from ullage.cache.v1.state_pb2 import Node, Occupant, Report
from ullage.cache.v1.unit_pb2 import Unit

if TYPE_CHECKING:
    from ullage.cache.v1.cache_pb2_grpc import CacheServiceAsyncStub

Work: TypeAlias = "grpc.aio.StreamStreamCall[api.WorkRequest, api.WorkResponse]"

# A leader sends a response every second.
SILENCE_SECONDS = 4
# The cache drops a scheduler that decides nothing for 15 s.
MIRROR_SECONDS = 10
RETRY_SECONDS = 1
MAX_REFUSED_UNITS = 1024


def amounts(resources: Iterable[Resource]) -> dict[str, int]:
    return {resource.name: resource.amount for resource in resources}


class Mirror:
    """The cluster as one cache sees it."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.reports: dict[str, Report] = {}
        self.occupants: dict[str, Occupant] = {}
        # None while a snapshot is incomplete.
        self.cursor: api.Cursor | None = None
        self.changed = asyncio.Event()

    def apply(self, response: api.WatchResponse) -> None:
        if response.reset:
            self.nodes, self.reports, self.occupants = {}, {}, {}
        for change in response.changes:
            match change.WhichOneof("kind"):
                case "node":
                    self.nodes[change.node.name] = change.node
                case "node_removed":
                    self.nodes.pop(change.node_removed, None)
                case "report":
                    self.reports[change.report.node] = change.report
                case "report_removed":
                    self.reports.pop(change.report_removed, None)
                case "occupant":
                    self.occupants[change.occupant.uid] = change.occupant
                case "occupant_removed":
                    self.occupants.pop(change.occupant_removed, None)
        self.cursor = response.cursor if response.HasField("cursor") else None
        self.changed.set()

    async def follow(self, cache: "CacheServiceAsyncStub") -> NoReturn:
        async for response in cache.Watch(api.WatchRequest(resume_from=self.cursor)):
            self.apply(response)
        raise ConnectionError("the cache ended the watch")

    async def reach(self, wanted: api.Cursor) -> None:
        while not (
            self.cursor is not None
            and self.cursor.incarnation == wanted.incarnation
            and self.cursor.sequence >= wanted.sequence
        ):
            self.changed.clear()
            await self.changed.wait()

    def free(self) -> dict[str, Counter[str]]:
        """What is free on each node. A scheduler for a large cluster would keep this up to date in apply."""
        free = {}
        for name, node in self.nodes.items():
            reported = self.reports.get(name, Report()).allocatable
            free[name] = Counter(amounts(reported) | amounts(node.allocatable))
        for occupant in self.occupants.values():
            if occupant.node in free:
                free[occupant.node].subtract(amounts(occupant.requests))
        return free


def domains(mirror: Mirror, unit: Unit) -> list[list[str]]:
    """The sets of nodes that the unit may use together. With no required topology, all nodes are one."""
    by_values = defaultdict(list)
    for name, node in sorted(mirror.nodes.items()):
        if all(key in node.labels for key in unit.required_topology):
            by_values[tuple(node.labels[key] for key in unit.required_topology)].append(name)
    anchors = mirror.nodes.keys() & unit.anchors
    return [nodes for nodes in by_values.values() if anchors.issubset(nodes)]


def fits(requests: dict[str, int], free: Counter[str]) -> bool:
    # The free amount is negative on a node whose pods request more than its allocatable.
    return all(amount <= max(free[name], 0) for name, amount in requests.items())


def first_fit(mirror: Mirror, unit: Unit, avoid: Container[str]) -> api.Place | None:
    free = mirror.free()
    for nodes in domains(mirror, unit):
        place = api.Place()
        for member in unit.members:
            requests = amounts(unit.templates[member.template].requests)
            for node in nodes:
                if node not in avoid and fits(requests, free[node]):
                    free[node].subtract(requests)
                    place.placements.add(uid=member.uid, node=node)
                    break
        if len(place.placements) >= unit.needed:
            return place
    return None


class Scheduler:
    def __init__(self) -> None:
        self.mirror = Mirror()
        # By unit key: the nodes that the cache has refused, and why. Forgotten once a decision is accepted.
        self.refused: dict[str, dict[str, str]] = {}

    def decide(self, assignment: api.Assignment) -> api.Decision:
        unit = assignment.unit
        decision = api.Decision(unit=unit.key, generation=assignment.generation, cursor=self.mirror.cursor)
        refused = self.refused.get(unit.key, {})
        if place := first_fit(self.mirror, unit, refused):
            decision.place.CopyFrom(place)
        else:
            why = f"first fit found no room for {unit.needed} pod(s) on {len(self.mirror.nodes)} node(s)"
            decision.wait.reason = api.WAIT_REASON_NO_FIT
            decision.wait.message = "; ".join([why, *refused.values()])
            decision.wait.wake_on.append(api.WAKE_ROOM)
            if unit.required_topology:
                decision.wait.wake_on.append(api.WAKE_TOPOLOGY)
        return decision

    def handle_verdict(self, decision: api.Decision, verdict: api.Verdict) -> None:
        nodes = [placement.node for placement in decision.place.placements]
        if not verdict.HasField("refusal"):
            outcome = f"placed on {', '.join(nodes)}" if nodes else f"waits: {decision.wait.message}"
            print(f"{decision.unit}: {outcome}", flush=True)
            self.refused.pop(decision.unit, None)
            return
        reason, message = verdict.refusal.reason, verdict.refusal.message
        print(f"{decision.unit}: {api.RefusalReason.Name(reason)}: {message}", flush=True)
        if reason == api.REFUSAL_REASON_CONFLICT:
            self.refused.setdefault(decision.unit, {})[verdict.refusal.node] = message
            # Nothing says that a unit is gone, or that another scheduler has placed it.
            if len(self.refused) > MAX_REFUSED_UNITS:
                del self.refused[next(iter(self.refused))]

    async def answer(self, work: Work, term: int) -> NoReturn:
        ids = itertools.count(1)
        sent: dict[int, api.Decision] = {}
        while True:
            response = await receive(work)
            for verdict in response.verdicts:
                self.handle_verdict(sent.pop(verdict.id), verdict)
            for assignment in response.assignments:
                await asyncio.wait_for(self.mirror.reach(assignment.cursor), MIRROR_SECONDS)
                decision = self.decide(assignment)
                decision.id, decision.term = next(ids), term
                sent[decision.id] = decision
                await send(work, api.WorkRequest(decisions=[decision]))

    async def work_for(self, address: str) -> str:
        """Works for a leader until something fails. From a standby, returns the leader's address."""
        # By default grpcio sends a socket's path as the HTTP/2 authority, which the server refuses.
        options = [("grpc.default_authority", "localhost")]
        async with grpc.aio.insecure_channel(address, options) as channel:
            cache = CacheServiceStub(channel)
            work = cache.Work()
            # With a window of 1, each assignment's cursor covers all of our earlier placements. With more,
            # we would have to count them ourselves until Watch shows them as assumed pods.
            await send(work, api.WorkRequest(hello=api.Hello(name=f"python-{os.getpid()}", window=1)))
            greeting = await receive(work)
            if greeting.HasField("welcome"):
                print(f"{address}: leads in term {greeting.welcome.term}", flush=True)
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self.mirror.follow(cache))
                    tasks.create_task(self.answer(work, greeting.welcome.term))
            print(f"{address}: redirects to {greeting.redirect.address}", flush=True)
            return greeting.redirect.address

    async def run(self, addresses: list[str]) -> None:
        for address in itertools.cycle(addresses):
            try:
                address = await self.work_for(address)
                # One redirect is enough: during an election two standbys may point at each other.
                await self.work_for(address)
            except* (grpc.aio.AioRpcError, ConnectionError, TimeoutError) as errors:
                print(f"{address}: {describe(errors.exceptions[0])}", flush=True)
            await asyncio.sleep(RETRY_SECONDS)


async def send(work: Work, request: api.WorkRequest) -> None:
    # If the call has ended, the next read says why.
    with contextlib.suppress(asyncio.InvalidStateError):
        await asyncio.wait_for(work.write(request), SILENCE_SECONDS)


async def receive(work: Work) -> api.WorkResponse:
    response = await asyncio.wait_for(work.read(), SILENCE_SECONDS)
    if not isinstance(response, api.WorkResponse):
        raise ConnectionError("the cache ended the work stream")
    return response


def describe(error: Exception) -> str:
    if isinstance(error, grpc.aio.AioRpcError):
        return f"{error.code().name}: {error.details()}"
    return "the cache is silent" if isinstance(error, TimeoutError) else str(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("caches", nargs="+", help="each cache's --listen: unix:PATH or a loopback HOST:PORT")
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(Scheduler().run(parser.parse_args().caches))


if __name__ == "__main__":
    main()
