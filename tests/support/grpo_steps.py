"""Real steps of TRL's GRPO trainer on the CPU, with checks of what it trains on.

A model this small never writes a valid reply. So a few of its choices are narrowed: a reply is one
of two that differ in one token, and the model's own odds decide which. Run it in a folder whose
`tasks` has `answer`, and `broken`, which gives no verdict.
"""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

import terminalbench

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP, TURNS, STEPS = 4, 2, 3

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def reply(digit):
    commands = [{"keystrokes": f"echo 4{digit} >answer\n", "duration": 9}]
    text = json.dumps({"analysis": "", "plan": "", "commands": commands}, separators=(",", ":"))
    return [*tokenizer.encode(text), tokenizer.eos_token_id]


RIGHT, WRONG = reply(2), reply(3)
sampled = []
generate = model.generate


def narrowed(input_ids, attention_mask, **options):
    def allowed(_, ids):
        place = len(ids) - input_ids.shape[1]
        return [RIGHT[place], WRONG[place]]

    made = generate(
        input_ids=input_ids,
        attention_mask=attention_mask,
        prefix_allowed_tokens_fn=allowed,
        **options,
    )
    for prompt, mask, whole in zip(input_ids, attention_mask, made, strict=True):
        sampled.append((prompt[mask.bool()].tolist(), whole[len(prompt) :].tolist()))
    return made


model.generate = narrowed
groups = []


class Checked(GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        sampled.clear()
        batch = super()._generate_and_score_completions(inputs)
        trained = (batch["completion_mask"] * batch["tool_mask"]).bool()
        advantages = batch["advantages"]
        if inputs[0]["prompt"] == "broken":
            assert not trained.any() and not advantages.any()
            groups.append(None)
            return batch

        for row in range(GROUP):
            (opening, first), (context, last) = sampled[row], sampled[GROUP + row]
            prompt = batch["prompt_ids"][row][batch["prompt_mask"][row].bool()].tolist()
            ids = batch["completion_ids"][row]
            assert prompt == opening
            assert prompt + ids[batch["completion_mask"][row].bool()].tolist() == context + last
            assert ids[trained[row]].tolist() == first + last
            between = tokenizer.decode(context[len(opening + first) :])
            assert between.startswith("\n<|im_start|>user\nNew output"), between
            assert between.endswith("<|im_end|>\n<|im_start|>assistant\n"), between
        rewards = torch.tensor([float(last == RIGHT) for _, last in sampled[GROUP:]])
        assert torch.allclose(advantages, (rewards - rewards.mean()) / (rewards.std() + 1e-4))
        groups.append(rewards.tolist())
        return batch


Path("prompt.txt").write_text("{instruction}\n{terminal_state}")
text_format = terminalbench.TextFormat(prompt_template="prompt.txt")
config = GRPOConfig(
    output_dir="output",
    max_steps=STEPS,
    num_generations=GROUP,
    per_device_train_batch_size=GROUP,
    max_completion_length=len(RIGHT),
    temperature=5.0,
    shuffle_dataset=False,
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)
before = model.lm_head.weight.detach().clone()
own = {"max_turns": TURNS, "text_format": text_format, "until_idle": True}
with terminalbench.TrlEnvironment("tasks", **own) as env:
    trainer = Checked(
        model,
        args=config,
        processing_class=tokenizer,
        train_dataset=env.dataset,
        rollout_func=env.rollout,
        reward_funcs=env.reward,
    )
    trainer.train()

print("Rewards:", groups)
assert [rewards is None for rewards in groups] == [False, True, False]
for rewards, logged in zip(groups, trainer.state.log_history, strict=False):
    assert (logged["grad_norm"] > 0) == (len(set(rewards or ())) == 2), logged
    assert logged["faults"] == (rewards is None)
assert model.lm_head.weight.isfinite().all() and not model.lm_head.weight.equal(before)
