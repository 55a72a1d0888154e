"""Where built kernels are kept, and whether what is there may be loaded.

Each framework version, set of flags and state of the sources has its own folder. It holds the
library, a manifest that is renamed into place last, and a note if the latest build did not finish.
"""

import dataclasses
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
from pathlib import Path

import platformdirs

SOURCES = Path(__file__).parent / "csrc"
FRAMEWORKS = {"tensorflow": "TensorFlow", "torch": "torch", "jax": "JAX"}
_OLDEST_JAXLIB = (0, 6, 2)
REBUILD = "Run `python -m keras_seqops build`."
# No trapping math lets selects vectorize; no contraction makes every CPU round alike.
CXX_FLAGS = (
    *("-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden"),
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off"),
)


class Unavailable(Exception):
    """The kernels cannot be built or used. The message says why, and what to do."""


class NeverBuilt(Unavailable):
    pass


@dataclasses.dataclass(frozen=True)
class Manifest:
    library: str
    sha256: str
    architectures: list[int]  # empty without CUDA
    cuda: str  # the toolkit's version, or why there is no CUDA


@dataclasses.dataclass(frozen=True)
class Target:
    framework: str
    folder: Path
    version: str = ""
    compile_flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()

    @property
    def takes_cuda(self) -> bool:
        return self.framework != "jax"

    @property
    def manifest_path(self) -> Path:
        return self.folder / "manifest.json"

    @property
    def failure_path(self) -> Path:
        return self.folder / "failure.txt"

    def read(self) -> Manifest:
        """The manifest of an intact library. Loading any other could crash the process."""
        try:
            if not self.manifest_path.exists():
                raise self._missing()
            manifest = Manifest(**json.loads(self.manifest_path.read_text()))
            intact = sha256(self.folder / manifest.library) == manifest.sha256
        except (OSError, TypeError, ValueError) as error:
            raise Unavailable(f"Cannot read {self.folder}: {error}. {REBUILD}") from error
        if not intact:
            library = self.folder / manifest.library
            raise Unavailable(f"The library {library} is truncated or damaged. {REBUILD}")
        return manifest

    def _missing(self) -> Unavailable:
        if self.failure_path.exists():
            return Unavailable(self.failure_path.read_text())
        builds = self.folder.parent.glob(f"{self.framework}-*/manifest.json")
        versions = {path.parent.name.split("-", 1)[1].rpartition("-")[0] for path in builds}
        if not versions:
            return NeverBuilt(f"No kernels are built. {REBUILD}")
        if self.version in versions:
            return Unavailable(f"The kernels were built for another keras-seqops. {REBUILD}")
        built = f"{FRAMEWORKS[self.framework]} {', '.join(sorted(versions))}"
        return Unavailable(
            f"The kernels were built for {built}, but this is {self.version}. {REBUILD}"
        )


def installed_frameworks() -> list[str]:
    """TensorFlow's tools may have brought along a JAX that is too old for us."""
    names = [name for name in ("tensorflow", "torch") if importlib.util.find_spec(name)]
    if importlib.util.find_spec("jax") and importlib.util.find_spec("jaxlib"):
        numbers = re.findall(r"\d+", importlib.metadata.version("jaxlib"))
        names += ["jax"] if tuple(map(int, numbers)) >= _OLDEST_JAXLIB else []
    return names


def target_for(framework: str) -> Target:
    # torch is called through a C interface, so its library suits every torch.
    version, compile_flags, link_flags, abi = "", [], ["-lgomp"], ""
    if framework == "tensorflow":
        import tensorflow as tf

        version = tf.__version__
        compile_flags, link_flags = tf.sysconfig.get_compile_flags(), tf.sysconfig.get_link_flags()
        # Paths stay out of the key, so that environments with the same TensorFlow share a build.
        flags = [flag for flag in compile_flags if not flag.startswith("-I")]
        abi = repr((tf.version.GIT_VERSION, flags, tf.sysconfig.get_build_info()))
    elif framework == "jax":
        jaxlib = importlib.metadata.distribution("jaxlib")
        version, link_flags = jaxlib.version, ["-pthread"]
        compile_flags = [f"-I{jaxlib.locate_file('jaxlib/include')}"]
    key = hashlib.sha256(repr((abi, CXX_FLAGS, platform.machine())).encode())
    for source in sorted(SOURCES.iterdir()):
        key.update(source.read_bytes())
    root = os.environ.get("KERAS_SEQOPS_CACHE") or platformdirs.user_cache_dir("keras-seqops")
    name = "-".join(part for part in (framework, version, key.hexdigest()[:16]) if part)
    folder = Path(root).expanduser().absolute() / name
    return Target(framework, folder, version, tuple(compile_flags), tuple(link_flags))


def sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
