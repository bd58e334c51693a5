"""Load what `--model` or `--teacher` names. Only a teacher imports torch."""

from typing import TYPE_CHECKING

from clipdiet.errors import InputError
from clipdiet.runtime.backends import Backend
from clipdiet.runtime.bundle import locate
from clipdiet.runtime.encoder import Encoder
from clipdiet.runtime.model import Model
from clipdiet.storage import StrPath
from clipdiet.teachers import DEFAULT_TEACHER

if TYPE_CHECKING:
    from clipdiet.cluster import Cluster
    from clipdiet.teachers.teacher import Teacher

ModelSource = StrPath | Encoder


def load_model(source: ModelSource = "starter", backend: Backend | None = None) -> Encoder:
    """Load a bundle, `starter`, `small` or a teacher as an encoder.

    `teacher` is the default teacher and `teacher:NAME` any other. Both need the build extra.
    """
    if isinstance(source, Encoder):
        return source
    if isinstance(source, str) and source.partition(":")[0] == "teacher":
        return load_teacher(source.partition(":")[2] or DEFAULT_TEACHER)
    if (locate(source) / "run.json").is_file():
        raise InputError(f"{source}: is a run. `clipdiet export` makes a bundle of it.")
    return Model.load(source, backend)


def load_teacher(name: str = DEFAULT_TEACHER, cluster: "Cluster | None" = None) -> "Teacher":
    """Load the teacher `name`, to run on the device and in the precision of `cluster`."""
    from clipdiet.teachers.from_open_clip import OpenClipTeacher
    from clipdiet.teachers.from_transformers import TransformersTeacher
    from clipdiet.teachers.names import find_checkpoint

    checkpoint = find_checkpoint(name)
    adapter = OpenClipTeacher if checkpoint.library == "open_clip" else TransformersTeacher
    return adapter(name, checkpoint, cluster)


def teacher_space(name: str) -> str:
    """The embedding space of the teacher `name`, which is checked but not loaded."""
    from clipdiet.teachers.names import find_checkpoint

    return find_checkpoint(name).space
