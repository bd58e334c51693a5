"""The `base` preset: put the teacher's image tower in 8 bits, and distil a text tower for it."""

from dataclasses import dataclass, replace

from clipdiet.calibration.search import search
from clipdiet.distill.train.calibration_inputs import photo_inputs, text_inputs
from clipdiet.distill.train.embedders import TextEmbedder
from clipdiet.distill.train.stages import FLOAT_FILE, Schedule, Stages, save_weights
from clipdiet.distill.train.trainer import Curve

# An epoch under INT8 has so many texts at most. It has only the rounding to make up for.
_INT8_TEXTS = 16_000


@dataclass
class TextStages(Stages):
    """Trains the text tower against the teacher's own embeddings of the photos."""

    image_is_done: bool
    """Whether the image tower came in 8 bits, from a `full` model."""

    def schedule(self) -> Schedule:
        return [
            (self.calibrate_image, not self.image_is_done),
            (self.sentences, True),
            (self.calibrate, True),
            (self.int8, True),
        ]

    def calibrate_image(self) -> None:
        """Quantize the teacher's image tower."""

        def run() -> None:
            batches = photo_inputs(self.corpus, self.recipe.seed)
            search(self.student.image, batches, self.plan.aim, "Calibrating the image tower")

        self.cluster.update(self.student.eval(), run)

    def sentences(self) -> Curve | None:
        """Train the text tower in float."""
        return self._fit_new_text_tower("sentences")

    def int8(self) -> Curve | None:
        """Quantization-aware training of the text tower, towards the teacher as before."""
        share = min(1, _INT8_TEXTS / self.corpus.training_texts)
        stage = replace(self.recipe.int8, epochs=share * self.recipe.int8.epochs)
        texts = TextEmbedder(self.student.text, self.corpus)
        return self._fit_to_teacher("int8", stage, texts, "Training under INT8")

    def _calibrate(self) -> None:
        text_alone = self.student.text.state_dict(prefix="text.")
        save_weights(text_alone, self.folder / FLOAT_FILE)
        self._quantize("text", text_inputs(self.corpus, self.student.text, self.recipe.seed))
