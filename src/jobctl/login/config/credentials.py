"""Telling a credential by its name or its looks. These are guesses, so none of them may change what a run does."""

import functools
import re

from jobctl.core.store.placeholders import SECRET_PREFIX

_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|APIKEY|(API|ACCESS|SECRET|PRIVATE|AUTH|WANDB)_KEY)$"
)
_A_MODELS_TOKEN = re.compile(
    r"(^|_)(EOS|BOS|PAD|UNK|SEP|CLS|MASK|STOP|START|END|EOT|PER|SPECIAL|IMAGE|FIRST|LAST|NEXT|MAX|MIN|NUM|NEW"
    r"|IMPLICIT|PADDING|PLACEHOLDER|THINK)_TOKEN$"
)
_AN_ACCESS_TOKEN = re.compile(r"(^|_)(HF|HUB|API|AUTH|ACCESS|BEARER|BOT|GITHUB|SESSION)_TOKEN$")
_DOUBTFUL_NAME = re.compile(r"(^|_)(KEY|PAT|PASS|PWD|AUTH|AUTHORIZATION|DSN|SIG|SIGNATURE|WEBHOOK(_URL)?)$")
_PIECE_OF_TEXT = re.compile(r"[A-Za-z]{1,11}|\d{1,6}|\W+|[<\[].*[>\]]|.*\s.*", re.S)

# By their issuers' prefixes, since a file can hold a token that is not in the environment.
_SHAPES = {
    "hf_": r"hf_[A-Za-z0-9]{34}",
    "ghp_": r"ghp_[A-Za-z0-9]{36}",
    "github_pat_": r"github_pat_\w{82}",
    "glpat-": r"glpat-[\w-]{20,}",
    "sk-": r"\bsk-(?:(?:proj|ant)-[\w-]{40,}|[A-Za-z0-9]{32,})",
    "AKIA": r"\bAKIA(?!\w*EXAMPLE)[A-Z0-9]{16}\b",
    "AIza": r"\bAIza[\w-]{35}\b",
    "xoxb-": r"\bxoxb-\d[\w-]{20,}",
    "PRIVATE KEY": r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?:\s|\\n)+[A-Za-z0-9+/=]{4}[^-]*",
}
_ASSIGNMENT = re.compile(r"""(?<![\w$])([A-Za-z_]\w*)[ \t]*=[ \t]*("[^"\n]*"|'[^'\n]*'|[^\s;"']*)""")


@functools.lru_cache(4096)
def is_secret_name(name: str) -> bool:
    name = _as_variable(name)
    if name.startswith(SECRET_PREFIX):
        return True
    return bool(_SECRET_NAME.search(name) and not _A_MODELS_TOKEN.search(name))


def is_secret(name: str, value: str, *, is_variable: bool) -> bool:
    """Where the name leaves a doubt, as initializer_token and text_key do, the value decides."""
    if value.lower() in ("", "true", "false"):
        return False
    if not is_secret_name(name):
        return has_doubtful_name(name) and (looks_random(value) or "://" in value)
    name = _as_variable(name)
    may_be_a_models = name.endswith("TOKEN") and not (is_variable or _AN_ACCESS_TOKEN.search(name))
    return not (may_be_a_models and _PIECE_OF_TEXT.fullmatch(value))


def has_doubtful_name(name: str) -> bool:
    return bool(_DOUBTFUL_NAME.search(_as_variable(name)))


def looks_random(value: str) -> bool:
    """Whether it is too random to stand in a program by chance."""
    if len(value) < 16 or re.search(r"\s", value) or value.startswith(("/", ".", "~")):
        return False
    return any(re.search(r"\d", part) for part in re.findall(r"[A-Za-z0-9]{12,}", value))


def is_worth_searching_for(value: str) -> bool:
    """A short value, a path, a plain word and a model's token stand in many files for reasons of their own."""
    if len(value) < 7 or value.startswith("/"):
        return False
    return not re.fullmatch(r"[a-z]{,11}|\d{,11}|[<\[].*[>\]]", value)


def tokens_in(text: str) -> list[str]:
    tokens = []
    for prefix, shape in _SHAPES.items():
        if prefix in text:
            tokens += re.findall(shape, text)
    return tokens


def literal_assignments(shell: str) -> list[tuple[str, str]]:
    """Each secret NAME=value whose value is written out, in shell lines or a .env file."""
    assignments = []
    for name, quoted in _ASSIGNMENT.findall(shell):
        value = quoted.strip("\"'")
        is_expanded = value.startswith(("$", "`")) and not quoted.startswith("'")
        if value and is_secret_name(name) and not is_expanded:
            assignments.append((name, value))
    return assignments


def variable_for(key: str) -> str:
    return SECRET_PREFIX + _as_variable(key.strip("-")).removeprefix(SECRET_PREFIX)


def _as_variable(name: str) -> str:
    return re.sub(r"\W", "_", name.upper())
