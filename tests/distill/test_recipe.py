import pytest

from clipdiet.distill.recipe import Recipe, load_recipe
from clipdiet.errors import InputError


def test_a_file_changes_only_what_it_names(tmp_path):
    (tmp_path / "r.toml").write_text("seed = 3\n[tune]\nepochs = 9\n")
    recipe = load_recipe(tmp_path / "r.toml", seed=4, teacher=None)
    assert (recipe.seed, recipe.tune.epochs, recipe.teacher) == (4, 9, None)
    assert recipe.tune.batch_size == Recipe().tune.batch_size and load_recipe() == Recipe()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("epochs = 1", "epochs"),
        ("tune.epoch = 1", "tune.epoch"),
        ("losses.match = -1", "losses.match"),
        ("losses = { match = 0, ranking = 0 }", "losses.*match or ranking"),
        ("losses.temperature = nan", "losses.temperature"),
        ("tune.depth = 1.5", "tune.depth"),
        ("augment.crop = true", "augment.crop"),
        ("hint_layers = [0]", "hint_layers.0"),
        ('preset = "huge"', "preset"),
        ('precision = "8"', "precision"),
        ("domain_share = 0", "domain_share"),
        ("drift = 0", "drift"),
        ("[", "TOML"),
    ],
)
def test_a_bad_recipe_names_its_field(tmp_path, text, cause):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_recipe(tmp_path / "r.toml")
