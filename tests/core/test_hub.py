"""jobctl and huggingface_hub agree on the token and the caches."""

import json
import subprocess
import sys

import pytest

from jobctl.core.hub import Denied, Hub

CONSTANTS = "from huggingface_hub import constants as c; print(c.HF_HOME, c.HF_HUB_CACHE)"


@pytest.mark.parametrize(
    "variables",
    [{}, {"XDG_CACHE_HOME": "/x"}, {"HF_HOME": "~/hf"}, {"HUGGINGFACE_HUB_CACHE": "/old"}, {"HF_HUB_CACHE": "$HOME/c"}],
    ids=str,
)
def test_the_folders_are_the_librarys(tmp_path, monkeypatch, variables):
    monkeypatch.setenv("HOME", str(tmp_path))
    env = {"HOME": str(tmp_path), **variables}
    hub = Hub(env)
    assert subprocess.check_output([sys.executable, "-c", CONSTANTS], env=env, text=True).split() == [
        str(hub.home),
        str(hub.downloads),
    ]


@pytest.mark.parametrize("way", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "the login's file", "training.hub_token"])
def test_a_private_model_is_checked_with_the_token_that_the_job_will_have(project, hub, tmp_path, monkeypatch, way):
    hub.add("org/model", {"config.json": json.dumps({"model_type": "llama"}), "tokenizer_config.json": "{}"})
    hub.tokens["org/model"] = "the-right-one"
    project.sft()
    assert "org/model" in project.problems(local=True)[0]
    overrides = []
    if way == "training.hub_token":
        overrides.append(f"{way}=the-right-one")
    elif way.isupper():
        monkeypatch.setenv(way, "the-right-one")
    else:
        (tmp_path / "hf").mkdir(exist_ok=True)
        (tmp_path / "hf/token").write_text("the-right-one\n")
    assert not any("not checked" in note for note in project.plan(*overrides, local=True).notes)


def test_a_renamed_model_is_followed_with_the_token(hub, monkeypatch):
    hub.add("org/new", {"config.json": "{}"})
    hub.tokens["org/new"] = "the-right-one"
    hub.renamed["org/old"] = "org/new"
    with pytest.raises(Denied):
        Hub({"HF_ENDPOINT": hub.url}).read("org/old", None, "config.json")
    assert Hub({"HF_ENDPOINT": hub.url, "HF_TOKEN": "the-right-one"}).read("org/old", None, "config.json") == b"{}"


def test_a_mirror_that_refuses_whoami_still_answers(hub):
    hub.whoami = (403, "")
    Hub({"HF_ENDPOINT": hub.url}).greet()
    assert hub.requests == ["/api/whoami-v2"]


def test_a_dataset_is_not_taken_for_downloaded_because_another_of_its_owner_is(tmp_path):
    (tmp_path / "datasets/Org___my_rows").mkdir(parents=True)
    hub = Hub({"HF_HOME": str(tmp_path)})
    assert (hub.has_dataset("Org/MyRows"), hub.has_dataset("Org/other")) == (True, False)


def test_the_library_is_not_loaded_for_a_file_that_is_cached(hub, tmp_path):
    hub.add("org/model", {"config.json": "{}"})
    assert Hub({"HF_ENDPOINT": hub.url}, tmp_path).read("org/model", None, "config.json") == b"{}"
    again = Hub({"HF_ENDPOINT": hub.url}, tmp_path)
    assert (again.read("org/model", None, "config.json"), again._client) == (b"{}", None)
