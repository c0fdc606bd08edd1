"""A short text is in many files, so it is a leak only with a second reason."""

from support.tasks import harbor_task, new_trial, reward_if
from terminalbench.authoring.leaks import Secrets, find_leaks


async def test_short_answers_are_found_and_chance_matches_are_not(native, tmp_path):
    hidden = {"expected.txt": "7\n", "answer-2": "48213\n", "answer-3": "hello", "test.in": "1234"}
    leaks = {"expected.txt": "\ufeff7\r\n", "notes": "48213", "solution/x": "9051\n"}
    others = {"count": "7\n", "answer": "hello\n", "in": "1234", "golden": "905", "answer.0": "0"}
    task = harbor_task(
        tmp_path / "task",
        instruction="Say hello.",
        test=reward_if('[ "$(cat out)" = 9051 ]'),
        files={f"tests/{name}": text for name, text in hidden.items()}
        | {f"environment/{name}": text for name, text in (leaks | others).items()},
    )
    async with new_trial(native, task) as trial:
        await trial.reset()
        found = await find_leaks(trial.sandbox, trial.task)
    assert Secrets(trial.task).held_by("/etc/version", b"48213") is None
    assert sorted(leak.removeprefix("The agent's sandbox has ") for leak in found) == [
        "an answer that is spelt out in the tests' test.sh, as /app/solution/x.",
        "the tests' answer-2, as /app/notes.",
        "the tests' expected.txt, as /app/expected.txt.",
    ]
