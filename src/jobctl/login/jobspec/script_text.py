"""What the text of a user's batch script says about its steps, for which sacct shows a failure and no intent."""

import re

_KILLS_BY_NAME = re.compile(r"^[^#\n]*\b(pkill|killall|pgrep|pidof|fuser|xargs\b.*\bkill)\b", re.M)
# The line has srun, or closes a quotation or a block that may have it, and then has a lone &.
_STEP_IN_BACKGROUND = re.compile(r"""^([^#\n]*\bsrun\b|[ \t]*['")}]).*(?<![&<>|])&(?![&>])""", re.M)
# A training may depend on the work of these, as on a whole copy of its data.
_WORKING_TOOLS = ("mkdir", "rmdir", "rm", "cp", "mv", "ln", "touch", "chmod", "rsync", "tar", "ray")
_HANDLES_FAILURE = re.compile(r"^\s*(if|elif|while|until)\b|\|\|")
_LONE_PIPE = re.compile(r"(?<!\|)\|(?!\|)")
_TENDS_RAYS_SERVERS = re.compile(r"\bray\s+(start|stop|status)\b")


def may_kill_own_step(script: str) -> bool:
    """A script waits for a step in the foreground, so only one in the background can meet its `pkill`."""
    whole_lines = _with_whole_lines(script)
    return bool(_KILLS_BY_NAME.search(whole_lines) and _STEP_IN_BACKGROUND.search(whole_lines))


def tools_allowed_to_fail(script: str) -> list[str]:
    """The tools whose failure the script expects at each `srun` of them, as in `srun rm old || true`."""
    whole_lines = _with_whole_lines(script)
    allowed = []
    for tool in _WORKING_TOOLS:
        uses = re.findall(rf"^[^#\n]*\bsrun\b[^#\n]*[ \t/]{tool}[ \t][^#\n]*", whole_lines, re.M)
        if uses and all(_expects_failure(line) for line in uses):
            allowed.append(tool)
    return allowed


def _expects_failure(line: str) -> bool:
    if _TENDS_RAYS_SERVERS.search(line):  # they exit with 1 when the first of them has stopped
        return True
    if _LONE_PIPE.search(line):  # the script sees only the code of the pipe's last command
        return False
    return _HANDLES_FAILURE.search(line) is not None


def _with_whole_lines(script: str) -> str:
    return script.replace("\\\n", " ")
