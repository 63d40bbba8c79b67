"""A unit plugin that sends each unit to the cheapest pool of nodes that holds it.

A node's pool is its label example.com/pool, and the plugin's args give each pool's price. A unit whose pods
have the label example.com/max-price is kept out of more expensive pools.
"""

import argparse
import asyncio
import contextlib
import json
from collections import defaultdict
from collections.abc import AsyncIterator

import grpc

from ullage.cache.v1.basics_pb2 import OPERATOR_IN
from ullage.cache.v1.state_pb2 import Node
from ullage.cache.v1.unit_pb2 import Unit
from ullage.unitplugin.v1 import plugin_pb2 as api
from ullage.unitplugin.v1.plugin_pb2_grpc import (
    UnitPluginServiceServicer,
    add_UnitPluginServiceServicer_to_server,
)

POOL = "example.com/pool"
MAX_PRICE = "example.com/max-price"


def advise(unit: Unit, nodes: dict[str, Node], prices: dict[str, float]) -> api.AdviseResponse:
    try:
        max_price = float(unit.labels.get(MAX_PRICE, "inf"))
    except ValueError:
        return api.AdviseResponse(refusal=f"{MAX_PRICE} must be a number")
    affordable = sorted((pool for pool in prices if prices[pool] <= max_price), key=prices.__getitem__)
    if not affordable:
        return api.AdviseResponse(refusal=f"no pool costs {max_price:g} or less")

    answer = api.AdviseResponse()
    # Locate. A selector stays small however many nodes it matches.
    answer.located.selector.terms.add().labels.add(key=POOL, operator=OPERATOR_IN, values=affordable)
    # Group. Names can say what no selector can.
    by_pool = defaultdict(list)
    for name, node in nodes.items():
        by_pool[node.labels.get(POOL)].append(name)
    for pool in affordable:
        answer.domains.add(name=f"pool={pool}", nodes=api.NodeSet(names=by_pool[pool]))
    return answer


class Plugin(UnitPluginServiceServicer):
    async def Advise(
        self, requests: AsyncIterator[api.AdviseRequest], context: object
    ) -> AsyncIterator[api.AdviseResponse]:
        # Each scheduler has a stream of its own, which starts with all the nodes.
        nodes: dict[str, Node] = {}
        prices: dict[str, float] = {}
        async for request in requests:
            if request.args_json:
                prices = json.loads(request.args_json).get("prices", {})
            for change in request.changes:
                if change.HasField("node"):
                    nodes[change.node.name] = change.node
                elif change.HasField("node_removed"):
                    del nodes[change.node_removed]
            if request.HasField("question"):
                unit = request.question.unit
                answer = advise(unit, nodes, prices)
                answer.id = request.question.id
                outcome = answer.refusal or ", ".join(domain.name for domain in answer.domains)
                print(f"{unit.namespace}/{unit.name}: {outcome}", flush=True)
                yield answer


async def serve(address: str) -> None:
    server = grpc.aio.server()
    add_UnitPluginServiceServicer_to_server(Plugin(), server)
    server.add_insecure_port(address)
    await server.start()
    print(f"listening on {address}", flush=True)
    try:
        await server.wait_for_termination()
    finally:
        await server.stop(grace=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", help="unix:PATH or a loopback HOST:PORT")
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve(parser.parse_args().address))


if __name__ == "__main__":
    main()
