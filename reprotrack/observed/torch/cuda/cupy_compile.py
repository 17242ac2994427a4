"""`python cupy_compile.py FILE.cu ARCH` writes the cubin to stdout. It runs in a process of its own."""

import sys
from pathlib import Path

REFUSED_BY_COMPILER = 3  # an exit code


def compile_source(path: Path, architecture: str) -> bytes:
    from cupy.cuda import nvrtc

    try:
        nvrtc.getVersion()
    except Exception as error:
        # Some CuPy releases do not look for NVRTC among torch's wheels, but use it once torch has loaded it.
        print(f"NVRTC was not found without torch: {error}", file=sys.stderr)
        import torch  # noqa: F401

    program = nvrtc.createProgram(path.read_text(), path.name, [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch=sm_{architecture}", "-std=c++17", f"-I{path.parent}"])
    except nvrtc.NVRTCError as error:
        print(nvrtc.getProgramLog(program) or error, file=sys.stderr)
        sys.exit(REFUSED_BY_COMPILER)
    return nvrtc.getCUBIN(program)


if __name__ == "__main__":
    sys.stdout.buffer.write(compile_source(Path(sys.argv[1]), sys.argv[2]))
