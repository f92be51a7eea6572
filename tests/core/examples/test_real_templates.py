"""Every form of data, through the chat templates of real models."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
from data_forms import ANSWER, FORMS, QUESTION, WRONG

import jobctl
from jobctl.core.data.recipe import Recipe
from jobctl.core.examples import encoding, samples

SHIPPED = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
NO_TOOLS = {"sharegpt with tools", "openai tools"}
NO_SYSTEM = {"alpaca with history", "openai system column"}
# What each must refuse, by its source. It must take all else.
REFUSED = {
    "cohere": NO_TOOLS,
    "deepseek_r1_distill": {*NO_TOOLS, "reasoning"},
    "deepseekv3_v2": {"reasoning"},
    "gemma": NO_TOOLS | NO_SYSTEM,
    "gemma3": NO_TOOLS,
    "gemma4": set(),
    "glm4moe": set(),
    "gptoss": set(),
    "lfm2": NO_TOOLS,
    "llama3": NO_TOOLS,
    "llama3_1": set(),
    "llama3_2": set(),
    "mistral": NO_TOOLS,
    "nemotron_3_nano": set(),
    "olmo3_instruct": set(),
    "phi3": NO_TOOLS,
    "phi4": NO_TOOLS,
    "qwen2_5": set(),
    "qwen3": set(),
    "qwen3_coder": set(),
    "smollm2": NO_TOOLS,
}
OTHERS = sorted(
    path.stem for path in SHIPPED.glob("*.jinja") if path.stem not in REFUSED and "training" not in path.stem
)
SIGNS_OF_A_WRONG_FORM = ("human", "observation", "'type': 'text'", "{'thing'", '\\"thing\\"')


def split_by_loss(sample):
    return "\0".join(re.findall("⟦(.*?)⟧", sample, re.S)), re.sub("⟦.*?⟧", "\0", sample, flags=re.S)


def as_the_job_makes_it(form, model, template, **training):
    """With transformers' own tokenizer and rendering."""
    from jobctl.ranks.worker.tokenizing import DataFitting, JobTokenizer

    settings = dict.fromkeys(("revision", "tokenizer_path", "trust_remote_code"))
    settings |= {"name": str(model), "chat_template": template, "special_tokens": {"bos_token": "<pad>"}}
    fitting = DataFitting(settings, None, training)
    recipe = Recipe(form.task, None, {}, {}, evaluating=False, model=fitting.traits)
    recipe.fit_to_template = fitting.fit
    record = recipe.apply(form.record, "rows.jsonl:1")
    tokenizer = JobTokenizer(fitting.tokenizer, fitting.chat_template)
    if form.task == "dpo":
        return samples.render_pair(encoding.encode_pair(record, tokenizer).examples(), tokenizer)
    rules = encoding.LossRules.from_arguments(training)
    return samples.render_example(encoding.encode_supervised(record, tokenizer, rules), tokenizer)


def planned(project, form, model, name, *overrides):
    project.write("rows.jsonl", json.dumps(form.record))
    settings = f"""
        model: {{name: {model}, chat_template: {SHIPPED / name}.jinja, special_tokens: {{bos_token: <pad>}}}}
        data: {{train: rows.jsonl}}
        training: {{max_length: 4000}}
    """
    project.write("exp.yaml", settings)
    (sample,) = project.plan(f"task={form.task}", *overrides, local=True).samples
    return sample


@pytest.mark.parametrize("name", [*REFUSED, *(pytest.param(name, marks=pytest.mark.full) for name in OTHERS)])
def test_each_form_trains_on_the_right_text_or_is_refused_at_submit(project, tiny_model, name):
    project.home.mkdir()
    template = (SHIPPED / f"{name}.jinja").read_text()
    refused = set()
    for title, form in FORMS.items():
        try:
            shown = planned(project, form, tiny_model, name)
        except jobctl.InputError as error:
            refused.add(title)
            (problem,) = error.problems
            assert (problem.where, "chat template" in problem.cause) == ("rows.jsonl:1", True)
            with pytest.raises(jobctl.InputError, match="chat template"):
                as_the_job_makes_it(form, tiny_model, template)
            continue
        trained = as_the_job_makes_it(form, tiny_model, template)
        assert shown == samples.shortened(trained), title
        with_loss, without_loss = split_by_loss(trained)
        assert [text for text in form.with_loss if text not in with_loss] == [], (title, trained)
        assert [text for text in form.without_loss if text in with_loss or text not in without_loss] == [], trained
        assert [sign for sign in SIGNS_OF_A_WRONG_FORM if sign in trained and sign not in template] == [], trained
    assert refused == REFUSED.get(name, refused)


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss"])
def test_a_turn_of_weight_0_loses_its_end_token_too_and_the_next_turn_keeps_all(project, tiny_model, name):
    ends = {"qwen3": "<|im_end|>\n", "llama3_1": "<|eot_id|>", "gptoss": "<|"}
    sample = planned(project, FORMS["openai weights"], tiny_model, name)
    silent = re.search("⟧(.*)⟦", sample, re.S)[1]
    assert silent.endswith(WRONG + ends[name])
    assert "assistant" in silent
    assert QUESTION not in silent


@pytest.mark.parametrize("name", ["qwen3", "smollm2", "llama3"])
def test_assistant_only_loss_is_planned_with_the_template_that_trl_trains_with(project, tiny_model, name):
    form = FORMS["openai weights"]
    template = (SHIPPED / f"{name}.jinja").read_text()
    shown = planned(project, form, tiny_model, name, "training.assistant_only_loss=true")
    assert shown == as_the_job_makes_it(form, tiny_model, template, assistant_only_loss=True)
    with_loss, _ = split_by_loss(shown)
    assert (ANSWER in with_loss, WRONG in with_loss, QUESTION in with_loss) == (True, False, False)


@pytest.mark.parametrize("assistant_only", [False, True])
def test_the_tokens_and_labels_of_the_forms_that_trl_reads_are_trls(project, tiny_model, assistant_only):
    import datasets
    import trl
    from transformers import AutoTokenizer

    from jobctl.ranks.worker.tokenizing import JobTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_model, chat_template=(SHIPPED / "qwen3.jinja").read_text())
    turns = []
    for number in range(2):
        turns += [{"role": role, "content": f"{role} {number}"} for role in ("user", "assistant")]
    records = [{"messages": turns}, {"prompt": turns[:3], "completion": turns[3:]}]
    if not assistant_only:
        records += [{"text": ANSWER}, {"prompt": "The bo", "completion": "at"}]
    options = {"use_cpu": True, "bf16": False, "report_to": "none"}
    for record in records:
        config = trl.SFTConfig("out", assistant_only_loss=assistant_only, **options)
        theirs = trl.SFTTrainer(str(tiny_model), config, None, datasets.Dataset.from_list([record]), None, tokenizer)
        rules = encoding.LossRules(assistant_only=assistant_only)
        ours = encoding.encode_supervised(record, JobTokenizer(tokenizer, theirs.chat_template), rules)
        assert ours._asdict().items() <= theirs.train_dataset[0].items()
    if assistant_only:  # DPO has no such option
        return
    pairs = [{"chosen": "It is red.", "rejected": "It is blue."}, {"chosen": turns, "rejected": [*turns[:3], turns[1]]}]
    for pair in pairs:
        rows = datasets.Dataset.from_list([pair])
        theirs = trl.DPOTrainer(
            str(tiny_model), args=trl.DPOConfig("out", **options), train_dataset=rows, processing_class=tokenizer
        )
        assert encoding.encode_pair(pair, JobTokenizer(tokenizer))._asdict().items() <= theirs.train_dataset[0].items()
