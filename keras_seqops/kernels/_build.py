"""Compiles the kernels into the cache."""

import concurrent.futures
import contextlib
import dataclasses
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from keras_seqops.kernels._cache import (
    CXX_FLAGS,
    REBUILD,
    SOURCES,
    Manifest,
    Target,
    Unavailable,
    sha256,
)
from keras_seqops.kernels._toolchain import Cuda, find_cuda, find_cxx, run


class Builder:
    """Builds for one framework after another, and compiles the core that they share once.

    Given `architectures`, CUDA is required. Without them, a problem with nvcc leaves a library
    for the CPU, whose manifest says why. With None it leaves CUDA out.
    """

    def __init__(self, architectures: Sequence[int] | None, objects: Path) -> None:
        self._architectures, self._objects = architectures, objects
        self._cuda: Cuda | None = None
        self._no_cuda = "built with --cpu"
        try:
            self._cuda = None if architectures is None else find_cuda(architectures)
        except Unavailable as problem:
            self._do_without_cuda(problem)

    def build(self, target: Target) -> Manifest:
        if manifest := self._up_to_date(target):
            return manifest
        try:
            target.folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(target.folder / "lock"):
                return self._up_to_date(target) or self._build_locked(target)
        except OSError as error:
            raise Unavailable(
                f"Cannot write to the kernel cache ({error}). "
                "Set KERAS_SEQOPS_CACHE to a folder that is writable."
            ) from error

    def _do_without_cuda(self, problem: Unavailable) -> None:
        if self._architectures:
            raise problem
        self._cuda, self._no_cuda = None, str(problem)

    def _up_to_date(self, target: Target) -> Manifest | None:
        with contextlib.suppress(Unavailable):
            manifest, cuda = target.read(), self._cuda if target.takes_cuda else None
            if not cuda or (
                manifest.cuda == cuda.version
                and set(cuda.architectures) <= set(manifest.architectures)
            ):
                return manifest
        return None

    def _build_locked(self, target: Target) -> Manifest:
        # Written first, because a process that is killed cannot write it afterwards.
        target.failure_path.write_text(f"The last build was interrupted or is running. {REBUILD}")
        try:
            built = self._compile(target)
        except Unavailable as problem:
            target.failure_path.write_text(f"The last build failed. {problem}")
            raise
        digest = sha256(built)
        architectures = []
        toolkit = self._no_cuda if target.takes_cuda else "attention and recurrence alone"
        if self._cuda and target.takes_cuda:
            architectures, toolkit = self._cuda.architectures, self._cuda.version
        manifest = Manifest(f"kernels-{digest[:16]}.so", digest, architectures, toolkit)
        # Renames leave alone a library that a running process has mapped.
        staged = target.folder / "staged"
        shutil.copyfile(built, staged)
        staged.replace(target.folder / manifest.library)
        staged.write_text(json.dumps(dataclasses.asdict(manifest)))
        staged.replace(target.manifest_path)
        for library in target.folder.glob("kernels-*.so"):
            if library.name != manifest.library:
                library.unlink()
        target.failure_path.unlink()
        return manifest

    def _compile(self, target: Target) -> Path:
        cxx = [*find_cxx(), *CXX_FLAGS]
        with concurrent.futures.ThreadPoolExecutor() as pool:
            # Matrix products are half as fast without fused multiply-add.
            fused = [*cxx, "-ffp-contract=fast", "-fopenmp-simd"]
            sources = {"cpu.cc": cxx, "attention.cc": fused, "recurrence.cc": fused}
            core = pool.map(self._object, sources, sources.values())
            device = self._cuda_object(cxx[0]) if target.takes_cuda else None
            if target.framework == "tensorflow":
                # TensorFlow's headers are laid out as in its release build only with NDEBUG.
                flags = ["-O1", "-w", "-DNDEBUG", *target.compile_flags]
                flags += ["-DSEQOPS_CUDA"] if device else []
                binding = self._object("tensorflow_op.cc", [*cxx, *flags])
            elif target.framework == "jax":
                binding = self._object("jax_ffi.cc", [*cxx, "-O1", "-w", *target.compile_flags])
            else:
                binding = self._object("openmp.cc", [*cxx, "-fopenmp"])
            objects = [binding, *core]
        library = self._objects / f"{target.framework}.so"
        link = find_cxx()
        if self._cuda and device:
            # The runtime is static and hidden, so it cannot clash with the framework's own. It
            # must come before TensorFlow's library, which exports stubs of the same names.
            link = [self._cuda.nvcc, f"-ccbin={cxx[0]}", f"-L{self._cuda.library_folder}"]
            link += ["-cudart=static", "-Xlinker=--exclude-libs=ALL", str(device)]
            link += ["-lcudart_static"]
        run([*link, "-shared", "-o", library, *objects, *target.link_flags])
        return library

    def _cuda_object(self, host_compiler: str) -> Path | None:
        if not self._cuda:
            return None
        nvcc = [self._cuda.nvcc, f"-ccbin={host_compiler}", "-std=c++17", "-O3", "--threads=0"]
        try:
            flags = ["-Xcompiler=-fPIC,-fvisibility=hidden", *self._cuda.flags]
            return self._object("cuda.cu", [*nvcc, *flags])
        except Unavailable as problem:
            self._do_without_cuda(problem)
            return None

    def _object(self, source: str, compiler: Sequence[str]) -> Path:
        path = self._objects / f"{source}.o"
        if not path.exists():
            run([*compiler, "-c", SOURCES / source, "-o", path])
        return path


@contextlib.contextmanager
def building(architectures: Sequence[int] | None = ()) -> Iterator[Builder]:
    with tempfile.TemporaryDirectory(prefix="keras-seqops-") as objects:
        yield Builder(architectures, Path(objects))


def build(targets: Sequence[Target], architectures: Sequence[int] = ()) -> list[Manifest]:
    with building(architectures) as builder:
        return [builder.build(target) for target in targets]
