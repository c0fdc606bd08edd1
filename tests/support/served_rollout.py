"""One rollout by prime-rl's route: verifiers' env server, and its client that samples token ids.

The tokenizer is a real one, and only vLLM is scripted. Run it beside `rl.toml` and its tasks.
"""

import asyncio
import tomllib
from pathlib import Path

import verifiers.v1 as vf
from aiohttp import web
from transformers import AutoTokenizer
from verifiers.v1.serve import EnvClient, EnvServer

from support.model_server import json_reply

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
replies = [json_reply("echo 42 > answer\n", duration=1), *[json_reply(done=True)] * 2]
sampled = []


async def generate(request):
    ids = [*tokenizer.encode(replies[len(sampled)]), tokenizer.eos_token_id]
    sampled.append(((await request.json())["token_ids"], ids))
    logprobs = {"content": [{"token": f"token_id:{id}", "logprob": -id / 2**16} for id in ids]}
    choice = {"token_ids": ids, "logprobs": logprobs, "finish_reason": "stop"}
    return web.json_response({"choices": [choice]})


async def main():
    app = web.Application()
    app.router.add_post("/inference/v1/generate", generate)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"

    [source] = tomllib.loads(Path("rl.toml").read_text())["orchestrator"]["train"]["source"]
    config = vf.resolve_env_config(source["env"])
    server = EnvServer(config, "tcp://127.0.0.1:0")
    serving = asyncio.create_task(server.run())
    [task] = vf.load_taskset(config.taskset)
    client = EnvClient(address=server.address)
    episode = await client.run(
        task_data=task.data.model_dump(mode="json"),
        client=vf.TrainClientConfig(base_url=url, api_key_var="OPENAI_API_KEY"),
        model=MODEL,
        sampling=vf.SamplingConfig(),
    )
    await client.close()
    serving.cancel()
    await asyncio.gather(serving, runner.cleanup())

    [trace] = episode.traces
    assert episode.ok and trace.reward == 1, trace.errors
    [branch] = trace.branches
    made = [id for _, ids in sampled for id in ids]
    assert branch.token_ids == sampled[-1][0] + sampled[-1][1]
    trained = zip(branch.token_ids, branch.logprobs, branch.sampled_mask, strict=True)
    assert [(id, p) for id, p, is_made in trained if is_made] == [(id, -id / 2**16) for id in made]


asyncio.run(main())
