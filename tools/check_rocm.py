"""Checks the project against a real ROCm installation, on a machine that needs no GPU.

python tools/check_rocm.py symbols ROCM                       HIP has every function that we or CubeCL call
python tools/check_rocm.py code-objects ROCM TARGET FILES...  ROCm's code object manager reads each kernel's metadata
"""

import argparse
import ctypes
import json
import re
import subprocess
import sys
from pathlib import Path

# The value of AMD_COMGR_DATA_KIND_EXECUTABLE.
EXECUTABLE = 8


def library(rocm: Path, name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(min((rocm / "lib").glob(f"lib{name}.so*"))))


def source_of(*crates: str) -> list[str]:
    """The Rust source of each crate, as one text."""
    command = [
        "cargo",
        "metadata",
        "--filter-platform=host-tuple",
        "--locked",
        "--format-version",
        "1",
        "--features",
        "rocm",
    ]
    packages = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["packages"]
    folders = {package["name"]: Path(package["manifest_path"]).parent / "src" for package in packages}
    return ["".join(file.read_text() for file in folders[crate].rglob("*.rs")) for crate in crates]


def check_symbols(rocm: Path) -> None:
    bindings, *callers = source_of("cubecl-hip-sys", "cubecl-hip", "burn-moe-rocm")
    called = set(re.findall(r"pub fn (hip\w+)", bindings)) & set(re.findall(r"\b(hip\w+)\(", "".join(callers)))
    if not {"hipModuleLaunchKernel", "hipRuntimeGetVersion"} <= called:
        sys.exit(f"the search for calls is broken: {sorted(called)}")
    hip, hiprtc = library(rocm, "amdhip64"), library(rocm, "hiprtc")
    missing = sorted(name for name in called if not hasattr(hiprtc if name.startswith("hiprtc") else hip, name))
    if missing:
        sys.exit(f"ROCm lacks {', '.join(missing)}")
    print(f"ROCm has all {len(called)} functions")


class Comgr:
    """The code object manager, through which HIP reads a kernel as it loads it. Its handles are 64-bit integers."""

    def __init__(self, rocm: Path) -> None:
        self.library = library(rocm, "amd_comgr")

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self.library, f"amd_comgr_{function}")(*arguments):
            raise ValueError(f"amd_comgr_{function} failed with status {status}")

    def handle(self, function: str, *arguments: object) -> ctypes.c_uint64:
        result = ctypes.c_uint64()
        self.call(function, *arguments, ctypes.byref(result))
        return result

    def text(self, function: str, handle: ctypes.c_uint64) -> str:
        size = ctypes.c_size_t()
        self.call(function, handle, ctypes.byref(size), None)
        buffer = ctypes.create_string_buffer(size.value)
        self.call(function, handle, ctypes.byref(size), buffer)
        return buffer.value.decode()

    def check(self, code: bytes, target: str) -> None:
        data = self.handle("create_data", EXECUTABLE)
        self.call("set_data", data, ctypes.c_size_t(len(code)), code)
        instruction_set = self.text("get_data_isa_name", data)
        if instruction_set.split(":")[0] != f"amdgcn-amd-amdhsa--{target}":
            raise ValueError(f"it is for {instruction_set}")
        kernels = self.handle("metadata_lookup", self.handle("get_data_metadata", data), b"amdhsa.kernels")
        kernel = self.handle("index_list_metadata", kernels, ctypes.c_size_t(0))
        symbol, lanes = (
            self.text("get_metadata_string", self.handle("metadata_lookup", kernel, key))
            for key in (b".symbol", b".wavefront_size")
        )
        self.handle("symbol_lookup", data, symbol.encode())
        if int(lanes) != (64 if target.startswith("gfx9") else 32):
            raise ValueError(f"its waves have {lanes} lanes")


def check_code_objects(rocm: Path, target: str, files: list[Path]) -> None:
    comgr = Comgr(rocm)
    for file in files:
        try:
            comgr.check(file.read_bytes(), target)
        except ValueError as error:
            sys.exit(f"{file}: {error}")
    print(f"comgr read {len(files)} code objects for {target}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("symbols").add_argument("rocm", type=Path)
    objects = commands.add_parser("code-objects")
    objects.add_argument("rocm", type=Path)
    objects.add_argument("target")
    objects.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()
    if arguments.command == "symbols":
        check_symbols(arguments.rocm)
    else:
        check_code_objects(arguments.rocm, arguments.target, arguments.files)


if __name__ == "__main__":
    main()
