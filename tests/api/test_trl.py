"""The environment for TRL: with a scripted trainer, and with the real one."""

import os
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import terminalbench as tb
from support.model_server import json_reply
from support.tasks import SOLVE, harbor_task

pytestmark = pytest.mark.usefixtures("native_image")

END = 256
DONE = json_reply(done=True)
SOLVES = json_reply(f"{SOLVE}\n", duration=20)


class ByteTokenizer:
    """A token is a byte, or the end of a turn."""

    def encode(self, text, add_special_tokens, split_special_tokens=False):
        parts = [text] if split_special_tokens else text.split("<end>")
        return [token for part in parts for token in (*part.encode(), END)][:-1]

    def decode(self, ids, skip_special_tokens=False):
        end = b"" if skip_special_tokens else b"<end>"
        return b"".join(end if token == END else bytes([token]) for token in ids).decode()

    def apply_chat_template(self, messages, **_):
        return "".join(f"{m['role']}: {m['content']}<end>\n" for m in messages) + "assistant: "


class Trainer:
    """It has what we use of `GRPOTrainer`. The script maps an instruction to its replies."""

    chat_template, chat_template_kwargs, eos_token_ids, use_vllm = None, {}, [END], True
    accelerator = SimpleNamespace(num_processes=1)
    args = SimpleNamespace(max_completion_length=200, vllm_max_model_length=None)
    model = SimpleNamespace(config=SimpleNamespace(get_text_config=object))
    _tokenizer = ByteTokenizer()

    def __init__(self, script):
        self.script, self.sampled = script, []

    def _generate_single_turn(self, prompts, images, multimodal_fields, num_generations):
        texts = [self._tokenizer.decode(prompt) for prompt in prompts]
        turns = [(re.search("The task:\n(.*)", t)[1], t.count("\nassistant: ") - 1) for t in texts]
        replies = [self._tokenizer.encode(self.script[task][n], False) for task, n in turns]
        self.sampled += zip(prompts, replies, strict=True)
        return replies, [[-token / 100 for token in reply] for reply in replies], None


def rows_of(batch):
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def test_rewards_masks_and_tokens_line_up(tmp_path):
    prints = json_reply("echo '<''end>'; seq 2000\n", duration=20)
    script = {
        "solved": [f"{SOLVES}<end>", f"{DONE}<end>", f"{DONE}<end>"],
        "cut": [SOLVES] * 4,
        "wordy": [f"{prints}<end>"],
        "prints": [prints.replace("2000", "2") + "<end>", *[f"{DONE}<end>"] * 2],
        "broken": [f"{DONE}<end>"] * 2,
    }
    script |= {
        name: [r.replace("<''end>", "<''end\\u003e") for r in script[name]] for name in script
    }
    for name in script:
        harbor_task(
            tmp_path / name, instruction=name, **{"test": "true"} if name == "broken" else {}
        )
    trainer, logged = Trainer(script), {}
    own = {"max_turns": 4, "max_tokens": 6000, "until_idle": True, "system_prompt": "Be brief."}
    with tb.TrlEnvironment(tmp_path, **own) as env:
        batch = env.rollout(list(script), trainer)
    assert env.reward(**batch, log_metric=logged.__setitem__) == [1, 0, 0, 0, None]
    assert logged == {"faults": 0.2}
    *rows, broken = rows_of(batch)
    stops = [row["episode_result"].stop_reason for row in rows]
    assert stops == ["completed", "max_turns", "context_limit", "completed"]
    assert broken["env_mask"] == [0] * len(broken["completion_ids"])

    for row, replies in zip(rows, script.values(), strict=False):
        ids = row["prompt_ids"] + row["completion_ids"]
        mask = [0] * len(row["prompt_ids"])
        for prompt, reply in trainer.sampled:
            if ids[: len(prompt + reply)] == prompt + reply:
                mask += [0] * (len(prompt) - len(mask)) + [1] * len(reply)
        assert row["env_mask"] == mask[len(row["prompt_ids"]) :] and len(mask) == len(ids)
        pairs = zip(row["completion_ids"], row["env_mask"], strict=True)
        assert row["logprobs"] == [-token / 100 if is_sampled else 0 for token, is_sampled in pairs]
        # Each turn is ended once, whether or not the model did it, and never by the terminal.
        text = trainer._tokenizer.decode(ids)
        assert text.startswith("system: Be brief.<end>\nuser: ")
        assert text.count("<end>\nuser: ") == len(replies)
        assert ids.count(END) == 2 * len(replies) + (ids[-1] == END)
    assert "\n<end>\n1\n2\n" in text


def test_a_task_that_does_not_start_costs_only_its_own_rollout(tmp_path):
    harbor_task(tmp_path / "sound", instruction="sound")
    harbor_task(tmp_path / "unbuildable", dockerfile="COPY missing /")
    with tb.TrlEnvironment(tmp_path, max_turns=1, until_idle=True) as env:
        batch = env.rollout(["unbuildable", "sound"], Trainer({"sound": [f"{SOLVES}<end>"]}))
    assert [result and result.reward for result in batch["episode_result"]] == [None, 1]


def test_training_stops_when_nothing_gets_a_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr("terminalbench.api.trl.environment.MAX_BATCHES_WITHOUT_VERDICT", 2)
    with tb.TrlEnvironment(harbor_task(tmp_path / "task"), max_tokens=300) as env:
        assert env.rollout(["task"], Trainer({}))["episode_result"] == [None]
        with pytest.raises(tb.Fault, match=r"2 batches in a row .* Raise max_tokens"):
            env.rollout(["task"], Trainer({}))
        with pytest.raises(tb.UsageError, match="must be a task's id"):
            env.rollout([[{"role": "user", "content": "Hello."}]], Trainer({}))
    with pytest.raises(tb.UsageError, match="not open"):
        env.rollout(["task"], Trainer({}))
    with pytest.raises(tb.UsageError, match="max_turns: must be"):
        tb.TrlEnvironment("demo", max_turns=0)


@pytest.fixture
def python_with_trl():
    """torch is too large for the tests' own environment."""
    return os.environ.get("TBENCH_TEST_TRL_PYTHON") or pytest.skip(
        "TBENCH_TEST_TRL_PYTHON does not name a Python that has our extra trl"
    )


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
def test_the_real_trainer_takes_steps_on_them(python_with_trl, tmp_path):
    program = Path(__file__).parents[1] / "support/grpo_steps.py"
    harbor_task(tmp_path / "tasks/answer", instruction="Write 42.")
    harbor_task(tmp_path / "tasks/broken", instruction="Write 42.", test="true")
    subprocess.run([python_with_trl, program], cwd=tmp_path, check=True)


TINY = """
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained("tiny")
tokenizer.save_pretrained("tiny")
"""


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
def test_the_docs_example_runs_in_two_processes_of_which_one_ends_early(python_with_trl, tmp_path):
    harbor_task(tmp_path / "tasks/answer")
    harbor_task(tmp_path / "tasks/unbuildable", dockerfile="COPY missing /")
    page = (Path(__file__).parents[2] / "docs/trainers.md").read_text()
    [example] = [e for e in re.findall(r"(?s)```python\n(.*?)```", page) if "GRPOConfig" in e]
    small = "num_generations=2, per_device_train_batch_size=2, max_completion_length=2, max_steps=1"
    example = re.sub("num_generations=.*512", f"{small}, use_cpu=True, bf16=False", example)
    (tmp_path / "train.py").write_text(re.sub('"Qwen/.*"', '"tiny"', example))
    subprocess.run([python_with_trl, "-c", TINY], cwd=tmp_path, check=True)
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [python_with_trl, *launch, "--nproc-per-node=2", "train.py"]
    said = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "'faults': '0.5'" in said and "'completions/max_length': '20'" in said, said
