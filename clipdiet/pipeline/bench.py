"""`clipdiet bench`: check and time bundles and classifiers here, with the runtime install alone."""

import json
import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clipdiet import progress
from clipdiet.data.folders import list_folder
from clipdiet.devices.harness import Measured, Trial, measure
from clipdiet.devices.profile import measured_fields
from clipdiet.errors import InputError
from clipdiet.export import golden
from clipdiet.export.packaged import can_write_tflite
from clipdiet.runtime.backends import Accelerator, Backend, onnx_providers, tflite_package
from clipdiet.runtime.bundle import Bundle
from clipdiet.runtime.card import check_whole, format_of, read_card
from clipdiet.runtime.kernel import CORES, kernel_name
from clipdiet.storage import StrPath, replacing


@dataclass(frozen=True)
class Outcome:
    """One bundle on one back end: its figures, or the error that stopped them."""

    bundle: str
    backend: Backend
    accelerator: str | None
    measured: Measured | None
    error: str | None

    @property
    def ok(self) -> bool:
        return bool(self.measured and self.measured.golden.ok)


@dataclass(frozen=True)
class Bench:
    """All that `bench` found. `ok` if every outcome passed its golden vectors."""

    ok: bool
    machine: str
    kernel: str
    results: tuple[Outcome, ...]
    profile: dict[str, Any] | None
    """The fields of a device profile, from the quickest back end that passed."""


def bench(
    bundles: Sequence[StrPath] = ("starter",),
    *,
    backend: Backend | None = None,
    accelerator: Accelerator | None = None,
    threads: int | None = None,
    runs: int = 50,
    photos: StrPath | None = None,
    save_profile: StrPath | None = None,
) -> Bench:
    """Check and time each bundle or classifier on `backend`, or on every back end and provider."""
    if runs < 1 or (threads is not None and threads < 1):
        raise InputError("runs and threads must be at least 1")
    if save_profile and Path(save_profile).exists():
        raise InputError(f"{save_profile}: already exists, and will not be replaced")
    if save_profile and all(format_of(Path(source)) for source in bundles):
        raise InputError("a profile is measured with a bundle, such as starter")
    if photos:
        list_folder(Path(photos))
    folder = str(photos) if photos else None
    trials = [
        Trial(str(source), *runtime, threads, runs, folder)
        for source in bundles
        for runtime in _runtimes(source, backend, accelerator)
    ]
    results = []
    with progress.task("Measuring", len(trials)) as advance:
        for trial in trials:
            results.append(_outcome(trial))
            advance(1)
    machine = f"{platform.system()} {platform.machine()}, {CORES} cores"
    profile = _profile(results, machine)
    if save_profile and profile:
        with replacing(Path(save_profile)) as file:
            file.write(_toml(profile).encode())
    return Bench(all(r.ok for r in results), machine, kernel_name(), tuple(results), profile)


def _runtimes(
    source: StrPath, backend: Backend | None, accelerator: Accelerator | None
) -> list[tuple[Backend, Accelerator | None]]:
    """The back ends and accelerators to try `source` on. Raises if there is none."""
    own = format_of(Path(source))
    if own:
        check_whole(Path(source), read_card(Path(source)))
        formats: Sequence[Backend] = [own]
        runs_tflite = bool(tflite_package())
    else:
        bundle = Bundle.open(source)
        bundle.check()
        formats = bundle.manifest.formats
        on_demand = bundle.is_written_on_demand("tflite")
        runs_tflite = can_write_tflite() if on_demand else bool(tflite_package())
    first = backend or (own if accelerator else None) or "onnx"
    runtimes: list[tuple[Backend, Accelerator | None]] = [(first, accelerator)]
    if not (backend or accelerator):
        providers = [name for name in onnx_providers() if not name.startswith("CPU")]
        runtimes += [("onnx", Accelerator(name)) for name in providers]
        if runs_tflite:
            runtimes.append(("tflite", None))
        if sys.platform == "darwin":
            runtimes.append(("coreml", Accelerator("CPU_AND_NE")))
    usable = [runtime for runtime in runtimes if runtime[0] in formats]
    if not usable:
        listed = " and ".join(formats)
        raise InputError(f"{source}: has only {listed} files, which cannot be run so here")
    return usable


def _outcome(trial: Trial) -> Outcome:
    found = measure(trial, golden.picture())
    accelerator = trial.accelerator.name if trial.accelerator else None
    if isinstance(found, str):
        return Outcome(trial.bundle, trial.backend, accelerator, None, found)
    return Outcome(trial.bundle, trial.backend, accelerator, found, None)


def _profile(results: Sequence[Outcome], machine: str) -> dict[str, Any] | None:
    """The fields of a profile for the quickest back end, or None if none passed."""
    gigamacs: dict[tuple[Backend, str | None], float] = {}
    for result in (result for result in results if not format_of(Path(result.bundle))):
        multiplications = Bundle.open(result.bundle).manifest.image.multiplications
        if result.ok and result.measured and multiplications:
            rate = multiplications / result.measured.image.p50_ms / 1e6
            runtime = result.backend, result.accelerator
            # Larger models use a device better, so each back end counts with its least.
            gigamacs[runtime] = min(rate, gigamacs.get(runtime, rate))
    if not gigamacs:
        return None
    backend, accelerator = max(gigamacs, key=gigamacs.__getitem__)
    return {
        "description": f"{machine}, through {accelerator or backend}",
        "gigamacs": round(gigamacs[backend, accelerator], 3),
        **measured_fields(backend),
    }


def _toml(fields: dict[str, Any]) -> str:
    """Write flat fields as TOML, in which strings, numbers and lists look as in JSON."""
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in fields.items())
