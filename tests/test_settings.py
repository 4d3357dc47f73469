import pytest
from project import Project

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.fingerprint import mapping_key, model_key
from gme_pipeline.jobs.models.recipe import recipe_of
from gme_pipeline.schemas import SettingsError, load_settings


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"split": {"treshold": 3}}, "split: unknown key 'treshold'; did you mean 'threshold'"),
        ({"timezone": "Mars/Olympus"}, "not a time zone"),
        ({"warehouse": "ftp://host/x"}, "ftp:// is not supported"),
        ({"impressions": {"encoding": "utf-9"}}, "not a known encoding"),
        ({"impressions": {"features": {"label": "category"}}}, "a name that the warehouse uses"),
        ({"impressions": {"features": {"a": "category", "A": "text"}}}, "names two features"),
        ({"impressions": {"features": {"click": "category"}}}, "the label's own column"),
        ({"impressions": {"features": {"a": {"type": "text", "column": "b", "sql": "c"}}}}, "not both"),
        ({"impressions": {"features": {"a": "text"}}, "ads": {"attributes": {"a": "text"}}}, "both a feature"),
        ({"impressions": {"features": {"u": "text"}}, "users": {"path": "u.csv", "id": "u"}}, "must be a category"),
        ({"ads": {"created": "at"}}, "needs `path`"),
        ({"warehouse": "${GME_NOT_SET}"}, "GME_NOT_SET.*not set"),
    ],
)
def test_bad_settings_name_the_cause(tmp_path, changes, message):
    with pytest.raises(SettingsError, match=message):
        _ = Project(tmp_path, **changes).settings


def test_missing_or_broken_file(tmp_path):
    with pytest.raises(SettingsError, match="gme init"):
        load_settings(tmp_path / "gme.yml")
    (tmp_path / "gme.yml").write_text("a: [")
    with pytest.raises(SettingsError, match="not valid YAML"):
        load_settings(tmp_path / "gme.yml")


def test_environment_stays_text_and_paths_start_at_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("PLACE", "a: {b} #c")
    monkeypatch.setenv("GME_CONFIG", str(Project(tmp_path, warehouse="${PLACE}").config))
    assert load_settings().warehouse == tmp_path / "a: {b} #c"


def test_model_settings_override_the_recipe(tmp_path):
    project = Project(tmp_path, model={"recipe": "paper", "backbone": "pnn", "gamma": 0.5, "attention": False})
    recipe = recipe_of(project.settings.model)
    assert (recipe.backbone, recipe.gamma, recipe.attention, recipe.generator) == ("pnn", 0.5, False, "gme-a")
    with pytest.raises(PipelineError, match=r"model\.backbone must be one of dnn"):
        recipe_of(project.change(model={"backbone": "dnnn"}).settings.model)


@pytest.mark.parametrize("change", [{"decimal": ","}, {"encoding": "cp1252"}, {"delimiter": ";"}, {"columns": ["ad"]}])
def test_another_dialect_is_another_mapping(tmp_path, change):
    project = Project(tmp_path)
    assert mapping_key(project.settings) != mapping_key(project.change(impressions=change).settings)


def test_only_what_shapes_a_model_changes_its_key(tmp_path):
    project = Project(tmp_path)
    key = model_key(project.settings)
    assert model_key(project.change(model={"retrain_every_days": 1, "device": "cpu"}).settings) == key
    assert model_key(project.change(model={"embedding_dim": 8}).settings) != key
