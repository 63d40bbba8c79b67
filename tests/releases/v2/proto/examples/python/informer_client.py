"""Prints what an informer knows about its node, and then the node's pods each time they change."""

import argparse
import os
import sys
from collections.abc import Iterable

import grpc

from ullage.informer.v1 import informer_pb2 as api
from ullage.informer.v1.informer_pb2_grpc import InformerServiceStub
from ullage.informer.v1.objects_pb2 import PodMeta

TIMEOUT_SECONDS = 10


def describe(pods: Iterable[PodMeta]) -> str:
    return ", ".join(sorted(f"{pod.key} ({pod.phase})" for pod in pods)) or "none"


def read(informer: InformerServiceStub) -> None:
    status = informer.HasSynced(api.HasSyncedRequest(), timeout=TIMEOUT_SECONDS)
    print(f"synced: {status.synced}")
    for source in status.sources:
        if source.error:
            print(f"failing: {source.name}: {source.error}")

    node = informer.GetNode(api.GetNodeRequest(), timeout=TIMEOUT_SECONDS).node
    print(f"node: {node.name}, with {node.allocatable['cpu']}m of CPU allocatable")

    pods = informer.GetAllPods(api.GetAllPodsRequest(), timeout=TIMEOUT_SECONDS).pods
    print(f"pods: {describe(pods)}")


def watch(informer: InformerServiceStub) -> None:
    # Two subscribers to one kind cannot have the same name.
    name = f"python-example-{os.getpid()}"
    request = api.WatchRequest(name=name, description="Prints the pods", kinds=[api.KIND_ALL_PODS])
    # The first response is the current value.
    for response in informer.Watch(request):
        print(f"watch: {describe(response.target.pods)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", help="the informer's --listen: unix:PATH, or HOST:PORT on loopback")
    address: str = parser.parse_args().address

    # By default grpcio sends a socket's path as the HTTP/2 authority, which the server refuses.
    with grpc.insecure_channel(address, options=[("grpc.default_authority", "localhost")]) as channel:
        informer = InformerServiceStub(channel)
        try:
            read(informer)
            watch(informer)
        except grpc.RpcError as error:
            sys.exit(f"{address}: {error.code().name}: {error.details()}")
        except KeyboardInterrupt:
            pass


if __name__ == "__main__":
    main()
