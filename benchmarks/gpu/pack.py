"""Pack the wheels and the text that an offline GPU machine needs into build/pack."""

import argparse
import bz2
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from . import PACK

PYTHON = "3.12"
PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64", "manylinux1_x86_64")
# The pinned hosts, and those of their needs that the machine lacks or may have too old.
WHEELS = [
    *("transformers", "accelerate", "peft", "wrapt", "tokenizers", "kernels", "tomlkit"),
    *("huggingface-hub", "hf-xet", "click", "httpx2", "httpcore2", "truststore", "anyio", "idna"),
    *("hjson", "pydantic", "pydantic-core", "annotated-types", "typing-inspection", "typing-extensions"),
    *("prodigyopt", "momo-opt", "flashoptim"),
]
# It is published as source alone. The wheel that pip builds holds no compiled code, so it runs anywhere.
BUILT = "deepspeed"
PROSE = "wikitext2-test.txt"
MOST_BYTES = 50_000_000


def _pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps"], check=True)


def _as_installed(name: str) -> str:
    return f"{name}=={metadata.version(name)}"


def _wheels(folder: Path) -> None:
    machine = [f"--python-version={PYTHON}", *(f"--platform={platform}" for platform in PLATFORMS)]
    _pip("download", *machine, "--dest", folder, *map(_as_installed, WHEELS))
    _pip("wheel", "--wheel-dir", folder, _as_installed(BUILT))


def _code() -> bytes:
    """The installed torch's Python files, in the order of their names."""
    torch = Path(str(metadata.distribution("torch").locate_file("torch")))
    return b"".join(file.read_bytes() for file in sorted(torch.rglob("*.py")))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.pack", description=__doc__)
    parser.add_argument("data", type=Path, help=f"the folder that holds {PROSE}")
    prose = parser.parse_args().data / PROSE
    if not prose.is_file():
        parser.error(f"there is no {prose}: docs/results.md says where to get it")
    with tempfile.TemporaryDirectory() as scratch:
        new = Path(scratch, "pack")
        _wheels(new / f"python{PYTHON}")
        for name, text in {"code": _code(), "prose": prose.read_bytes()}.items():
            (new / f"{name}.bz2").write_bytes(bz2.compress(text))
        size = sum(file.stat().st_size for file in new.rglob("*") if file.is_file())
        if size > MOST_BYTES:
            sys.exit(f"The pack has {size:,} bytes, more than {MOST_BYTES:,}: take a wheel out of WHEELS.")
        shutil.rmtree(PACK, ignore_errors=True)
        shutil.copytree(new, PACK)
    print(f"Wrote {size / 1e6:.1f} MB to {PACK}")


if __name__ == "__main__":
    main()
