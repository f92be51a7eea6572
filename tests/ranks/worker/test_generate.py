"""`jobctl generate`, on the local backend."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from data_forms import FORMS, QUESTION, turn
from project import REPOSITORY, until

import jobctl

full = pytest.mark.full
SHORT = "generation.max_new_tokens=6"
CHATML = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
CHATML += "{{ '<assistant>' if add_generation_prompt }}"


@pytest.fixture
def generate(project, train):
    def run(model, file, *overrides, **options):
        return project.finish(jobctl.generate(model, file, overrides, local=True, **options)[0])

    return run


def rows_in(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_rows(project, name, rows):
    return project.write(name, "\n".join(map(json.dumps, rows)))


def one_at_a_time(folder, prompts, new_tokens=6):
    """By transformers alone, without padding."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
        yield tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def test_each_row_comes_back_in_order_with_what_transformers_generates(project, train, tiny_model):
    rows = [{"id": n, "prompt": "The tailor has" + " a boat" * (n * 7 % 11), "note": "é\ud83d"} for n in range(21)]
    write_rows(project, "${odd} name.jsonl", rows)
    arguments = [tiny_model, "${odd} name.jsonl", SHORT, "generation.batch_size=4", "resources.gpus=2"]
    printed = project.cli("generate", *arguments, "-o", "out/answers.jsonl", "--local", "--wait").stdout

    wanted = one_at_a_time(tiny_model, [row["prompt"] for row in rows])
    assert rows_in("out/answers.jsonl") == [row | {"generation": text} for row, text in zip(rows, wanted, strict=True)]
    details = jobctl.show()
    assert rows_in(Path(details.dir, "generations.jsonl")) == rows_in(details.output)
    assert (details.experiment["task"], details.step, details.model) == ("generate", 21, None)
    assert details.command.startswith("jobctl generate")
    assert details.gpu_hours.total > 0
    assert "21 of 21 generations were cut off" in printed
    assert details.output in printed
    with pytest.raises(jobctl.InputError, match="has answered every row"):
        jobctl.resume(details.id)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["generation.max_new_token=3"], "did you mean max_new_tokens?"),
        (["generation.temperature=warm"], "give a number"),
        (["generation.num_return_sequences=2"], "each row gets one generation"),
        (["training.learning_rate=1"], "task: generate does not use training"),
        (["-o", "prompts.jsonl"], "is the file of prompts"),
        (["-o", "."], "is a folder"),
        (["data.preprocess={prompt: 'join(long)'}"], "prompts.jsonl:1: this prompt has"),
        (["data.columns={other: prompt}"], "no column to answer"),
        (["sweep.seeds=2"], "use `jobctl submit`"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(project, tiny_model, arguments, words):
    write_rows(project, "prompts.jsonl", [{"prompt": "a", "long": "boat " * 300}])
    assert words in project.cli("generate", tiny_model, "prompts.jsonl", *arguments, "--local", code=2).stderr
    assert jobctl.status() == []


def test_any_form_is_laid_out_as_the_model_was_trained(project, tiny_model):
    folder = shutil.copytree(tiny_model, project.dir / "model")
    (folder / "chat_template.jinja").write_text(CHATML)
    project.write("exp.yaml", "task: generate\nmodel: {name: ./model}\ndata: {prompts: prompts.jsonl}\nbackend: local")
    asked = [{"prompt": QUESTION}, {"text": QUESTION}, {"instruction": QUESTION}, FORMS["question"].record]
    chats = [{"messages": [turn("user", QUESTION)]}, FORMS["sharegpt"].record, FORMS["sharegpt preference"].record]
    write_rows(project, "prompts.jsonl", asked + chats)
    assert project.plan().samples == [f"<user>{QUESTION}<eos><assistant>"] * 7
    (folder / "jobctl-training.json").write_text(json.dumps({"layout": "plain", "system_prompt": "Be brief."}))
    assert project.plan().samples == [f"Be brief.\n\n### Instruction:\n{QUESTION}\n\n### Response:\n"] * 7
    write_rows(project, "prompts.jsonl", asked)
    assert project.plan("data.layout=text").samples == [f"Be brief.\n\n{QUESTION}"] * 4


@full
def test_a_runs_best_adapter_answers_bare_prompts_in_the_layout_that_it_learnt(project, train, generate, tiny_model):
    rows = [{"instruction": f"Say {word}.", "output": f"Well, {word}."} for word in ("red", "blue")]
    write_rows(project, "rows.jsonl", rows * 4)
    settings = """
        name: tuned
        model: {lora: {r: 16, target_modules: all-linear}, special_tokens: [<new>], config: {attention_dropout: 0}}
        data: {train: rows.jsonl, eval: rows.jsonl, system_prompt: Be kind.}
        training: {learning_rate: 1e-2, max_steps: 80, save_steps: 40}
        evaluation: {slurm_eval: false}
    """
    project.sft(tiny_model, settings)
    tuned = train()
    project.write("prompts.txt", "Say blue.\nSay red.")
    details = generate("tuned", "prompts.txt")
    assert [row["generation"] for row in rows_in(details.output)] == ["Well, blue.", "Well, red."]
    assert (details.origin, details.warnings) == ({"model": {"run": tuned.id, "step": tuned.best.step}}, [])

    again = project.finish(jobctl.rerun(details.id)[0])
    assert again.output != details.output
    assert rows_in(again.output) == rows_in(details.output)


@full
@pytest.mark.parametrize("lora", ["null", "{r: 8, target_modules: all-linear}"])
def test_a_classifier_predicts_labels(project, train, generate, tiny_model, lora):
    rows = [{"text": f"The boat is {colour}", "label": colour} for colour in ("red", "blue", "green")]
    write_rows(project, "rows.jsonl", rows * 4)
    project.sft(tiny_model, "task: classification\ndata: {train: rows.jsonl, eval: null}")
    trained = train(f"model.lora={lora}", "training.learning_rate=5e-3", "training.max_steps=40")
    project.write("new.csv", "id,text\n1,The boat is green\n2,The boat is red")
    assert rows_in(generate(trained.model, "new.csv").output) == [
        {"id": "1", "text": "The boat is green", "generation": "green"},
        {"id": "2", "text": "The boat is red", "generation": "red"},
    ]


@full
def test_a_pipeline_stage_translates_with_the_model_of_the_one_before(project, train, tiny_model):
    pairs = [{"translation": {"en": en, "fr": fr}} for en, fr in (("red", "rouge"), ("blue", "bleu"))]
    write_rows(project, "pairs.jsonl", pairs * 4)
    project.write("count.py", "import sys\nprint(len(open(sys.argv[1]).readlines()), 'answers')")
    settings = f"""
        data: {{columns: {{prompt: translation.en, completion: translation.fr}}}}
        training: {{learning_rate: 3e-3, max_steps: 80}}
        stages:
          learn:
            task: seq2seq
            model: {{name: {REPOSITORY}/jobs/samples/t5.json, tokenizer_path: {tiny_model}}}
            data: {{train: pairs.jsonl}}
          answer: {{task: generate, model: {{name: "run:learn"}}, data: {{prompts: pairs.jsonl}}}}
          count: {{script: count.py, args: ["${{stages.answer.output}}"]}}
    """
    project.write("exp.yaml", settings)
    stages = jobctl.submit("exp.yaml", local=True)
    assert [member.state for member in jobctl.wait_all(stages.group.id, timeout_s=300)] == ["completed"] * 3
    assert [row["generation"] for row in rows_in(jobctl.show(stages[1].id).output)] == ["rouge", "bleu"] * 4
    assert "8 answers" in project.output(stages[2])


@full
def test_a_killed_rank_a_stop_and_other_ranks_change_no_row_and_redo_no_saved_batch(project, generate, tiny_model):
    rows = [{"prompt": f"Row {n}:" + " a boat" * (n % 9)} for n in range(400)]
    write_rows(project, "prompts.jsonl", rows)
    settings = ["generation.max_new_tokens=40", "generation.batch_size=2", "generation.temperature=1"]
    (run,) = jobctl.generate(tiny_model, "prompts.jsonl", [*settings, "resources.gpus=2"], local=True)
    project.reach_step(run, 20)
    os.kill(project.rank_process(run, 1), signal.SIGKILL)
    until(Path(run.dir, "attempts/2").exists)
    project.reach_step(run, jobctl.show(run.id).step + 10, attempt=2)
    jobctl.save(run.id, stop=True)
    stopped = project.finish(run, "stopped")

    batches = sorted(Path(run.dir, "generated-batches").iterdir())
    saved = []
    for path in batches:
        for batch in rows_in(path):
            saved += [row for row, _ in batch["rows"]]
    assert 30 <= len(saved) == len(set(saved)) == stopped.step < 400
    with batches[0].open("a") as file:
        file.write('{"rows": [[399, "torn')
    with pytest.raises(jobctl.InputError, match="--from-step 0"):
        jobctl.resume(run.id, ["generation.temperature=2"])
    details = project.finish(jobctl.resume(run.id, ["resources.gpus=1"])[0])
    assert f"answering {400 - len(saved)} of 400 rows" in project.output(run)
    assert rows_in(details.output) == rows_in(generate(tiny_model, "prompts.jsonl", *settings).output)
