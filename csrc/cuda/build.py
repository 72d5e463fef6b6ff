"""Compiles the CUDA kernels with the first nvcc that can. CMake runs it as `build.py HOST_COMPILER FOLDER`.

It prints the files to link as a CMake list, which is empty if no nvcc worked: that never stops an install.
pip hides a build's output, so the outcome also goes into `FOLDER/cuda_build.h`, for the run-time warning.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

CSRC = Path(__file__).resolve().parents[1]
SOURCES = sorted(CSRC.glob("cuda/*.cu"))
ARCHITECTURES = (75, 80, 86, 89, 90, 100, 120)
_OLDEST_RELEASE = 12


class Unusable(Exception):
    """Why one nvcc cannot build the kernels."""


def candidates() -> list[Path]:
    """A local toolkit comes before PyPI's, since it is the likelier to suit the driver."""
    if chosen := os.environ.get("CUDACXX"):
        return [Path(shutil.which(chosen) or chosen)]
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    folders = [f"{home}/bin", None] if home else [None, "/usr/local/cuda/bin"]  # None is the PATH.
    folders += [os.path.join(folder, "nvidia", "cu13", "bin") for folder in sys.path]
    found = (shutil.which("nvcc", path=folder) for folder in folders)
    return list(dict.fromkeys(Path(nvcc).absolute() for nvcc in found if nvcc))


def architectures(nvcc: Path) -> list[int]:
    """Those in `CUDAARCHS`, or else ours, as far as `nvcc` knows them."""
    known = {int(number) for number in re.findall(r"sm_(\d+)", _run(nvcc, "--list-gpu-code"))}
    wanted = {int(number) for number in re.findall(r"\d+", os.environ.get("CUDAARCHS", ""))}
    if unknown := wanted - known:
        raise Unusable(f"it does not know sm_{min(unknown)}, which CUDAARCHS asks for")
    if not (chosen := wanted or known.intersection(ARCHITECTURES)):
        raise Unusable("it knows none of our architectures")
    return sorted(chosen)


def flags(source: Path, numbers: list[int]) -> list[str]:
    """Machine code for each architecture, and PTX for the oldest, which the driver can compile for any later GPU."""
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
    targets.append(f"-gencode=arch=compute_{numbers[0]},code=compute_{numbers[0]}")
    # Where the compiler may fuse a product into a sum, aligned and misaligned rows could be rounded differently.
    unfused = ["--fmad=false"] if source.name == "rows.cu" else []
    return ["-std=c++17", "-O3", f"-I{CSRC}", "-Xcompiler=-fPIC,-fvisibility=hidden", "--threads=0", *unfused, *targets]


def build(nvcc: Path, host_compiler: str, folder: Path) -> tuple[list[Path], str]:
    """The files to link, and a description of them."""
    release = re.search(r"release ((\d+)\.\d+)", _run(nvcc, "--version"))
    if release is None or int(release[2]) < _OLDEST_RELEASE:
        raise Unusable(f"it is not of CUDA {_OLDEST_RELEASE} or later")
    numbers = architectures(nvcc)
    print(f"Compiling the CUDA kernels with {nvcc}", file=sys.stderr)
    # nvcc's own search for a host compiler may find another than the one that links the module.
    command: list[str | Path] = [nvcc, "-ccbin", host_compiler, "-c"]
    runtime = _static_runtime(_run(*command, "--dryrun", SOURCES[0]))
    objects = [folder / f"{source.name}.o" for source in SOURCES]
    for source, output in zip(SOURCES, objects, strict=True):
        _run(*command, *flags(source, numbers), source, "-o", output)
    return [*objects, runtime], f"CUDA {release[1]} for {', '.join(f'sm_{number}' for number in numbers)} and PTX"


def _static_runtime(dry_run: str) -> Path:
    """Looks where nvcc itself would link from. PyPI's says `lib64` there, and has `lib`."""
    settings = dict(re.findall(r"^#\$ (\w+)=(.*)$", dry_run, re.MULTILINE))
    folders = [word[2:] for word in shlex.split(settings.get("LIBRARIES", "")) if word.startswith("-L")]
    for folder in (*folders, os.path.join(settings.get("TOP", "/usr"), "lib")):
        if (library := Path(folder, "libcudart_static.a")).exists():
            return library.resolve()
    raise Unusable("its toolkit has no libcudart_static.a")


def _run(*command: str | Path) -> str:
    try:
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    except OSError as error:
        raise Unusable(error.strerror) from error
    if result.returncode != 0:
        print(result.stdout, file=sys.stderr)
        lines = result.stdout.strip().splitlines() or [f"exit status {result.returncode}"]
        raise Unusable(next((line for line in lines if re.search("error|fatal", line)), lines[-1]).strip()[:300])
    return result.stdout


def first_that_builds(host_compiler: str, folder: Path) -> tuple[list[Path], str]:
    """As `build`. If there is nothing to link, the description says why."""
    if sys.platform != "linux":
        return [], "they are built on Linux only"
    problems = []
    for nvcc in candidates():
        try:
            return build(nvcc, os.environ.get("CUDAHOSTCXX") or host_compiler, folder)
        except Unusable as problem:
            problems.append(f"{nvcc}: {problem}")
    return [], "; ".join(problems) or "no nvcc was found"


def main() -> None:
    host_compiler, folder = sys.argv[1], Path(sys.argv[2])
    files, description = first_that_builds(host_compiler, folder)
    print(f"CUDA kernels{'' if files else ' not built'}: {description}", file=sys.stderr)
    text = description.encode("ascii", "replace").decode()
    (folder / "cuda_build.h").write_text(f'constexpr const char* kCudaBuild = R"build({text})build";\n')
    print(*files, sep=";")


if __name__ == "__main__":
    main()
