"""`--hf-overrides`: what it merges, and which models and processes it reaches."""

import json
import shutil

import pytest

from playhead import ModelError, Settings, SettingsError
from playhead.checkpoint.overrides import overridden
from playhead.cli.main import main
from playhead.runtime.plan.model import configure_draft, configure_model
from tests.cli.test_foreign_flags import settings_of
from tests.support.checkpoints import edit_json, random_ids
from tests.support.engines import open_engine
from tests.support.reference import largest_error, load_reference, scored_reply
from tests.support.speculation import speculating

YARN = {"factor": 4.0, "original_max_position_embeddings": 1024}
PLAIN = {"rope_type": "default", "rope_theta": 5e5}


@pytest.mark.parametrize(
    ("fields", "overrides", "expected"),
    [
        ({"a": 1, "b": [1, 2]}, {"a": None, "b": [3]}, {"a": None, "b": [3]}),
        ({"text_config": {"a": 1}}, {"text_config": {"b": 2}}, {"text_config": {"a": 1, "b": 2}}),
        (
            {"text_config": {"a": 1}},
            {"text_config.b.c": 2},
            {"text_config": {"a": 1, "b": {"c": 2}}},
        ),
        (
            {"rope_scaling": None},
            {"rope_parameters": YARN},
            {"rope_scaling": None, "rope_parameters": YARN},
        ),
        ({"rope_scaling": PLAIN}, {"rope_parameters": YARN}, {"rope_scaling": PLAIN | YARN}),
        (
            {"rope_parameters": PLAIN | {"rope_type": "yarn"}},
            {"rope_scaling": None},
            {"rope_parameters": PLAIN},
        ),
        (
            {"rope_parameters": PLAIN},
            {"rope_theta": 7},
            {"rope_parameters": PLAIN | {"rope_theta": 7}, "rope_theta": 7},
        ),
    ],
)
def test_objects_are_merged_and_rope_goes_where_the_file_has_it(fields, overrides, expected):
    assert overridden(fields, overrides) == expected


@pytest.mark.parametrize("name", ["max_position_embeddings", "rope_scaling"])
def test_a_text_models_field_beside_its_section_is_refused(name):
    with pytest.raises(SettingsError, match=f"{name}.* text_config"):
        overridden({"text_config": {"max_position_embeddings": 8}}, {name: 16})


def test_each_spelling_gives_one_setting():
    expected = Settings(hf_overrides={"b": 2, "a": 1})
    assert (
        settings_of("""m --hf-overrides '{"a": 1, "b": 2}'""").hf_overrides == expected.hf_overrides
    )
    for flags in (
        """--json-model-override-args '{"b":2,"a":1}'""",
        "--hf-overrides.a 1 --hf-overrides.b 2",
    ):
        assert settings_of(f"m {flags}").hf_overrides == expected.hf_overrides
    assert settings_of("m --json-model-override-args {}").hf_overrides is None


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_older_spelling_of_yarn_keeps_the_files_theta(folder, tmp_path, ranks):
    edit_json(folder / "config.json", rope_parameters=PLAIN)
    edited = shutil.copytree(folder, tmp_path / "edited")
    edit_json(edited / "config.json", rope_parameters=PLAIN | YARN | {"rope_type": "yarn"})
    overrides = {"rope_scaling": {"type": "yarn", **YARN}}
    exact = {"dtype": "float32", "kv_cache_dtype": "float32", "context_length": 4096}
    with open_engine(folder, hf_overrides=overrides, tp_size=ranks, **exact) as engine:
        reply = scored_reply(engine, random_ids(60), 2)
    assert (
        largest_error(load_reference(edited), reply)
        < 0.002
        < 0.05
        < largest_error(load_reference(folder), reply)
    )


def test_a_draft_model_keeps_its_own_config(tiny):
    overrides = {"max_position_embeddings": 77}
    settings = Settings(hf_overrides=overrides, **speculating("STANDALONE", tiny))
    target = configure_model(str(tiny), settings)
    assert (target.model.context, configure_draft(target, settings).model.context) == (77, 1024)


def test_the_plan_follows_them(tiny, tmp_path, capsys):
    shutil.copy(tiny / "config.json", tmp_path)

    def weights(layers):
        overrides = json.dumps({"num_hidden_layers": layers})
        assert main(["plan", str(tmp_path), "--json", "--hf-overrides", overrides]) == 0
        return json.loads(capsys.readouterr().out)["memory"]["weights"]

    assert weights(200) > 1.9 * weights(100)


def test_an_error_says_that_they_may_be_its_cause(tiny):
    with pytest.raises(ModelError, match="with --hf-overrides: hidden_act"):
        configure_model(str(tiny), Settings(hf_overrides={"hidden_act": "relu"}))
