import pytest

from clipdiet.data import wordnet
from clipdiet.distill.corpus.classifier import check_classifier
from clipdiet.distill.corpus.dictionary import english_words
from clipdiet.distill.corpus.names import class_names, misspelt, other_names, taught_names
from clipdiet.errors import InputError
from clipdiet.runtime.spelling import Speller


def test_each_way_to_type_a_name_is_taught_one_meaning():
    taught = [sentence for sentence in taught_names(0) if sentence.twin == "a photo of a pizza."]
    assert {"pizza", "pizzas", "a pizza", misspelt("pizza", 0)} <= {s.text for s in taught}
    assert all(sentence.always_trains for sentence in taught)


@pytest.mark.parametrize(
    ("one", "many"),
    [
        *(("dog", "dogs"), ("school bus", "school buses"), ("cherry", "cherries")),
        *(("field mouse", "field mice"), ("camera", "cameras"), ("jeans", "jeans")),
        *(("snowman", "snowmen"), ("toy", "toys")),
    ],
)
def test_plurals(one, many):
    assert wordnet.plural(one) == many


def test_a_typo_is_one_slip():
    typos = {misspelt("giraffe", seed) for seed in range(40)}
    assert len(typos) > 25 and "giraffe" not in typos
    assert {Speller("giraffe").mend(typo) for typo in typos} == {"giraffe"}


def test_no_class_of_people_is_taught():
    assert class_names()["n02084071"] == "dog" and "n10287213" not in class_names()  # A man.
    assert "samosa" in other_names(40_000) and len(other_names(50)) == 50


def test_the_dictionary_leaves_english_alone():
    text = "skiers leaping past a wooded slope, firemen grinning at kids, a bmx, a tench, ikea"
    speller = Speller(english_words())
    assert speller.mend(text) == text
    assert speller.mend("piza recipt screnshot") == "pizza receipt screenshot"


@pytest.mark.parametrize("name", ["nonsense", "vit_small_patch14_dinov2.lvd142m", "resnet18.no"])
def test_a_model_without_imagenet_s_classes_is_no_classifier(name):
    with pytest.raises(InputError, match="no such classifier"):
        check_classifier(name)
