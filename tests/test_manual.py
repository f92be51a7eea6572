"""The manual's examples are read, parsed or run, and its links lead somewhere."""

import re
import shlex

import click
import pytest
from project import REPOSITORY

import jobctl
from jobctl.cli import main
from jobctl.login.config.load import load_profile

PAGES = [*sorted(REPOSITORY.glob("*.md")), *sorted((REPOSITORY / "docs").glob("*.md"))]
# An example is a part of a file, and names files that the reader has.
INCOMPLETE = re.compile(
    r"is empty|does not exist|task: \S+ needs|no data|nothing is evaluated|needs a metric|is not set|no run "
)


def blocks(language):
    found = [(page, text) for page in PAGES for text in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]
    return [pytest.param(text, id=f"{page.stem}-{number}") for number, (page, text) in enumerate(found)]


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


@pytest.mark.parametrize("text", [each for each in blocks("bash") if "jobctl " in each.values[0]])
def test_each_command_line_parses(text):
    for line in re.findall(r"^(?:\S*/)?jobctl (.*)", text.replace("\\\n", ""), re.M):
        name, *args = shlex.split(re.split(r" [>|] ", line)[0], comments=True)
        context = click.Context(main)
        main.get_command(context, name).make_parser(context).parse_args(args)


def test_the_python_example_runs(project, slurm, capsys):
    project.script("print('trained')")
    exec(re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/python.md").read_text(), re.S)[1])
    assert re.fullmatch(r"completed None \S+\n{'args.seed': 0} None\n{'args.seed': 1} None\n", capsys.readouterr().out)


def test_every_command_is_in_the_manual():
    manual = (REPOSITORY / "docs/commands.md").read_text()
    assert [name for name in main.list_commands(click.Context(main)) if not re.search(rf"`{name}[ `]", manual)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path
