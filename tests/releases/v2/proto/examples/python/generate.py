"""Generates Python modules, with type stubs, from all of Ullage's .proto files."""

import argparse
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROTO = HERE.parent.parent


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", nargs="?", type=Path, default=HERE / "generated", help="default: generated")
    out: Path = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)

    # A virtual environment in this directory has .proto files of its own.
    files = sorted(str(file) for file in PROTO.rglob("*.proto") if not file.is_relative_to(HERE.parent))
    scripts = Path(sysconfig.get_path("scripts"))
    plugins = [f"--plugin={scripts / name}" for name in ("protoc-gen-mypy", "protoc-gen-mypy_grpc")]
    outputs = [f"--python_out={out}", f"--grpc_python_out={out}"]
    stubs = [f"--mypy_out=quiet:{out}", f"--mypy_grpc_out=quiet:{out}"]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={PROTO}"]
    return subprocess.call([*protoc, *plugins, *outputs, *stubs, *files])


if __name__ == "__main__":
    sys.exit(main())
