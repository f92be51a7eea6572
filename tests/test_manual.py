"""The manual's examples are read, parsed or run, its links lead somewhere, and its reference is complete."""

import dataclasses
import re
import runpy
import shlex

import click
import pytest
from project import REPOSITORY

import jobctl
from jobctl.cli import main
from jobctl.login.config.load import load_profile

DOCS = REPOSITORY / "docs"
PAGES = [*sorted(REPOSITORY.glob("*.md")), *sorted(DOCS.rglob("*.md"))]
FENCED_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.S | re.M)
# An example is a part of a file, and names files that the reader has.
INCOMPLETE = re.compile(
    r"is empty|does not exist|task: \S+ needs|no data|nothing is evaluated|needs a metric|is not set|no run "
)


def page_name(page):
    return str(page.relative_to(REPOSITORY))


def blocks(*languages, containing=""):
    examples = []
    for page in PAGES:
        for number, (language, text) in enumerate(FENCED_BLOCK.findall(page.read_text())):
            if language in languages and containing in text:
                examples.append(pytest.param(text, id=f"{page.stem}-{number}"))
    return examples


def prose(page):
    return FENCED_BLOCK.sub("", page.read_text())


def relative_links(page):
    """The file and the anchor of each link. The anchor may be empty."""
    links = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        links.append((target.resolve(), anchor))
    return links


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def words_in_code_font(page):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]*)`", prose(page)))))


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(DOCS / "generate.py"))


@pytest.mark.parametrize("text", blocks("yaml"))
def test_each_yaml_example_has_only_keys_and_values_that_jobctl_takes(project, text):
    project.write("exp.yaml", text)
    project.write("base.yaml", "{}")
    try:
        if re.match(r"#.*(profile|clusters/)", text):
            load_profile("exp.yaml", project.dir)
        else:
            jobctl.plan("exp.yaml", check=False)
    except jobctl.InputError as error:
        assert [problem for problem in error.problems if not INCOMPLETE.search(problem.cause)] == []


@pytest.mark.parametrize("text", blocks("bash", "console", containing="jobctl "))
def test_each_command_line_parses(text):
    for line in re.findall(r"^(?:\$ )?(?:\S*/)?jobctl (?:--verbose )?(.*)", text.replace("\\\n", ""), re.M):
        before_redirection = re.split(r" [>|] ", line)[0]
        name, *args = shlex.split(before_redirection, comments=True)
        context = click.Context(main)
        main.get_command(context, name).make_parser(context).parse_args(args)


def test_the_python_example_runs(project, slurm, capsys):
    project.script("print('trained')")
    exec(re.search(r"```python\n(.*?)```", (DOCS / "reference/python.md").read_text(), re.S)[1])
    assert re.fullmatch(r"completed None \S+\n{'args.seed': 0} None\n{'args.seed': 1} None\n", capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_to_files_and_headings(page):
    broken = []
    for target, anchor in relative_links(page):
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{target}#{anchor}")
    assert broken == []


def test_the_table_of_contents_lists_every_page():
    contents = DOCS / "README.md"
    listed = {target for target, _ in relative_links(contents)}
    assert {page.resolve() for page in DOCS.rglob("*.md")} - listed == {contents.resolve()}


def test_the_generated_pages_are_current(generator):
    outdated = [path.name for path, text in generator["pages"]().items() if path.read_text() != text]
    assert outdated == [], "run `make docs`"


def test_the_reference_of_keys_is_made_from_ordinary_json_schema(generator):
    size = {"type": "object", "properties": {"gpus": {"type": "integer", "default": 1, "description": "How many."}}}
    properties = {
        "train": {"$ref": "#/$defs/Size", "description": "For training."},
        "eval": {"anyOf": [{"$ref": "#/$defs/Size"}, {"type": "null"}], "default": None},
        "device": {"type": "string", "enum": ["cuda", "cpu"], "default": "cuda"},
        "modules": {"type": "array", "items": {"type": "string"}},
        "limits": {"type": "object", "additionalProperties": {"type": "number"}},
    }
    page = generator["keys_page"]("# Keys", {"type": "object", "properties": properties, "$defs": {"Size": size}})
    assert re.findall(r"^\| `.*", page, re.M) == [
        "| `train` | [a mapping](#train) |  | For training. |",
        "| `eval` | [a mapping as for `train`](#train) |  |  |",
        "| `device` | `cuda`, `cpu` | `cuda` |  |",
        "| `modules` | a list (each item: text) |  |  |",
        "| `limits` | a mapping by name (each value: a number) |  |  |",
        "| `train.gpus` | a whole number | `1` | How many. |",
    ]


def test_every_command_is_in_the_manual():
    commands = main.list_commands(click.Context(main))
    assert {f"jobctl-{name}" for name in commands} - set(anchors(DOCS / "reference/commands.md")) == set()


def test_every_public_name_is_in_the_reference():
    assert set(jobctl.__all__) - words_in_code_font(DOCS / "reference/python.md") == set()


@pytest.mark.parametrize("name", ["RunDetails", "Watched", "Usage", "Plan"])
def test_every_field_of_a_report_is_in_the_reference(name):
    fields = {field.name for field in dataclasses.fields(getattr(jobctl, name))}
    assert fields - words_in_code_font(DOCS / "reference/json.md") == set()
