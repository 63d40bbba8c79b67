"""A reporter plugin that publishes a file's KEY=VALUE lines as labels, the kernel's release, and numbers."""

import argparse
import asyncio
import json
import platform
import signal
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import grpc

from pluginregistration import registration_pb2 as registration
from pluginregistration.registration_pb2_grpc import RegistrationServicer, add_RegistrationServicer_to_server
from reporterplugin.v1alpha1 import plugin_pb2 as api
from reporterplugin.v1alpha1.plugin_pb2_grpc import (
    ReporterPluginServicer,
    add_ReporterPluginServicer_to_server,
)

NAME = "python-labels"
CNR = api.GroupVersionKind(group="node.katalyst.kubewharf.io", version="v1alpha1", kind="CustomNodeResource")
CHECK_SECONDS = 0.5


def field(part: api.FieldType.ValueType, name: str, value: object) -> api.ReportField:
    return api.ReportField(fieldType=part, fieldName=name, value=json.dumps(value).encode())


def report(labels_file: Path, number_files: list[Path]) -> api.GetReportContentResponse:
    # The reporter checks each label, and says what is wrong with it.
    pairs = (line.partition("=") for line in labels_file.read_text().splitlines() if line.strip())
    labels = {key.strip(): value.strip() for key, _, value in pairs}
    kernel = {"propertyName": "kernel", "propertyValues": [platform.release()]}
    numbers = [{"propertyName": it.name, "propertyQuantity": it.read_text().strip()} for it in number_files]
    properties = field(api.Spec, "NodeResourceProperties", [kernel, *numbers])
    fields = [field(api.Metadata, "Labels", labels), properties]
    return api.GetReportContentResponse(content=[api.ReportContent(groupVersionKind=CNR, field=fields)])


class Plugin(RegistrationServicer, ReporterPluginServicer):
    def __init__(self, labels_file: Path, number_files: list[Path]) -> None:
        self.labels_file = labels_file
        self.number_files = number_files

    async def GetInfo(self, request: registration.InfoRequest, context: object) -> registration.PluginInfo:
        return registration.PluginInfo(type="ReporterPlugin", name=NAME, supported_versions=["v1alpha1"])

    async def NotifyRegistrationStatus(
        self, request: registration.RegistrationStatus, context: object
    ) -> registration.RegistrationStatusResponse:
        print("registered" if request.plugin_registered else f"refused: {request.error}", flush=True)
        return registration.RegistrationStatusResponse()

    async def GetReportContent(
        self, request: api.Empty, context: grpc.aio.ServicerContext[Any, Any]
    ) -> api.GetReportContentResponse:
        try:
            return report(self.labels_file, self.number_files)
        except (OSError, UnicodeError) as error:
            # After an error the last report is kept for the grace period. An empty one would clear it.
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    async def ListAndWatchReportContent(
        self, request: api.Empty, context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[api.GetReportContentResponse]:
        # Each stream tracks what it sent, because a restarted reporter needs the whole report again.
        sent = None
        while True:
            current = await self.GetReportContent(request, context)
            if current != sent:
                yield current
                sent = current
            await asyncio.sleep(CHECK_SECONDS)


async def serve(plugin_dir: Path, plugin: Plugin) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)

    server = grpc.aio.server()
    add_RegistrationServicer_to_server(plugin, server)
    add_ReporterPluginServicer_to_server(plugin, server)
    plugin_dir.mkdir(parents=True, exist_ok=True)
    socket = plugin_dir / f"{NAME}.sock"
    # A plugin that was killed has left its socket.
    socket.unlink(missing_ok=True)
    server.add_insecure_port(f"unix:{socket}")
    try:
        await server.start()
        await stopping.wait()
    finally:
        # A graceful stop would wait for the reporter's stream, which never ends.
        await server.stop(grace=None)
        socket.unlink(missing_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plugin_dir", type=Path, help="the reporter's --plugin-dir")
    parser.add_argument("labels_file", type=Path, help="one KEY=VALUE on each line")
    parser.add_argument("number_files", type=Path, nargs="*", help="each is a property with the file's name")
    args = parser.parse_args()
    asyncio.run(serve(args.plugin_dir, Plugin(args.labels_file, args.number_files)))


if __name__ == "__main__":
    main()
