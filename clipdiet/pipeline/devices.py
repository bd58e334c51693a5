"""`clipdiet devices`: the profiles, and how a bundle or a classifier fits each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from clipdiet.devices.profile import Profile, load_profile, profile_files
from clipdiet.runtime.bundle import Finding
from clipdiet.runtime.card import format_of, read_card
from clipdiet.storage import StrPath


@dataclass(frozen=True)
class Devices:
    """The profiles, and the findings on a bundle if one was given."""

    profiles: tuple[Profile, ...]
    findings: tuple[Finding, ...]


def devices(bundle: StrPath | None = None, names: Sequence[StrPath] = ()) -> Devices:
    """List all profiles, or those in `names`, and check a `bundle` or a classifier file on them."""
    profiles = tuple(map(load_profile, names or profile_files()))
    if not bundle:
        return Devices(profiles, ())
    from clipdiet.devices import rknn

    # No extra brings Rockchip's compiler. Unless its device was named, the lists alone will do.
    checked = [p if names or rknn.is_installed() else replace(p, rknn=None) for p in profiles]
    return Devices(profiles, tuple(_findings(bundle, checked)))


def _findings(source: StrPath, profiles: Sequence[Profile]) -> list[Finding]:
    from clipdiet.export.device_fit import examine_all, require_compiler

    for profile in profiles:
        require_compiler(profile)
    if format_of(Path(source)):
        from clipdiet.inspection.embedded_graph import read_graph
        from clipdiet.inspection.on_device import findings

        card = read_card(Path(source))
        return findings(read_graph(Path(source), card), card, profiles)

    from clipdiet.export.bundle import Contents
    from clipdiet.export.verify import golden_feeds
    from clipdiet.runs.folder import open_student

    contents = Contents.read(open_student(source))
    feeds = golden_feeds(contents.towers, contents.vocabulary)
    return examine_all(contents.towers.graphs, feeds, profiles)
