from pathlib import Path

import numpy as np

from clipdiet.data.folders import Sample
from clipdiet.data.metrics import NameSearch, search_by_name
from clipdiet.data.questions import Questions


def test_a_photo_shows_what_half_of_its_captions_name():
    captions = [
        ("Two dogs and a ball.", "A DOG runs", "a pet"),
        ("a hot dog on a plate",),
        ("buses", "a dog near a bus"),
    ]
    samples = [Sample(path=Path(), captions=own, label=None) for own in captions]
    shown = {name: rows.tolist() for name, rows in Questions.from_captions(samples).names.items()}
    assert shown == {"bus": [2], "dog": [0, 2], "hot dog": [1], "plate": [1]}


def test_search_by_name_counts_as_many_hits_as_there_are_right_photos():
    photos = np.eye(4, dtype=np.float32)
    names = np.array([[4, 3, 2, 1], [1, 2, 3, 4]], np.float32)
    found = search_by_name(names, photos, [np.array([0, 2]), np.array([1])])
    assert found == NameSearch(names=2, first=50, precision=25)
