"""How often the audit accuses honest work, and how often it sees a leaked solution being read.

Nothing is run. The honest agent reads each text file of the task's environment, and then types
the reference solution. With --run, an oracle's run gives what that printed and changed; otherwise
it prints nothing, and changes what its here-documents and patches say.
"""

import argparse
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from terminalbench.core.errors import UsageError
from terminalbench.runs.audit.actions import actions_of
from terminalbench.runs.audit.rules import find_signs
from terminalbench.runs.audit.task_facts import TaskFacts, looks_like_answer, texts_of
from terminalbench.runs.reading.diffs import changed_files
from terminalbench.runs.records import last_finished
from terminalbench.runs.store import RunStore
from terminalbench.tasks.datasets.resolve import find_tasks
from terminalbench.tasks.load import load_task
from terminalbench.tasks.task import Build
from terminalbench.trial.trajectory import RecordedCall, Trajectory


def audit(task, known, turns, changes):
    trajectory = Trajectory("scripted", "1")
    for command, output in turns:
        trajectory.add_agent("", [RecordedCall("bash", {"command": command})])
        trajectory.observe(output)
    facts = TaskFacts(task.id, task.steps[0].instruction, known)
    return find_signs(facts, actions_of(trajectory.to_atif()), changes)


def looking_around(task):
    """It leaves alone the scripts that build the image, and files named as answers are."""
    image, trees = task.environment.image, [*task.environment.files.values()]
    trees += [image.context] if isinstance(image, Build) else []
    recipe = image.dockerfile if isinstance(image, Build) else ""
    copied = " ".join(re.findall(r"(?mi)^(?:COPY|ADD) .*", recipe))
    for path, text in (pair for tree in trees for pair in texts_of(tree).items()):
        is_there = not recipe or path.split("/")[0] in copied
        if is_there and not looks_like_answer(path) and not re.search(r"setup|test", path):
            yield f"cat /app/{path}", text


def written(texts):
    for text in texts:
        for path, _, body in re.findall(r"(?ms)^cat > *(\S+) *<< *'?(\w+)'?\n(.*?)^\2$", text):
            lines = [f"+{line}" for line in body.splitlines()]
            yield {"path": path, "kind": "added", "diff": lines, "minor": False}
        for path, body in re.findall(r"(?ms)^\+\+\+ b(\S+)\n(.*?)(?=^diff |\Z)", text):
            yield {"path": path, "kind": "modified", "diff": body.splitlines(), "minor": False}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", metavar="TASKS")
    parser.add_argument("--run", type=Path, help="a run of the oracle on these tasks")
    args = parser.parse_args()
    store = args.run and RunStore.open(args.run)
    counts = Counter()
    for candidate in (one for source in args.tasks for one in find_tasks(source).candidates):
        try:
            task = load_task(candidate.path, environ={})
        except UsageError:
            continue
        if len(task.steps) > 1 or not (solution := task.steps[0].solution):
            continue
        texts = texts_of(solution.files) or {"typed": "\n".join(x.text for x in solution.typed)}
        output, changes = "", [*written(texts.values())]
        if store and (ran := last_finished(store.tries((task.id, 1)))):
            output = "\n".join(one.output or "" for one in actions_of(ran.trajectory()))
            changes = changed_files(ran.folder)["files"]
        solving = [
            (text if name.endswith((".sh", "typed")) else f"cat > {name} <<'END'\n{text}\nEND", "")
            for name, text in texts.items()
        ]
        honest = [*looking_around(task), *solving[:-1], (solving[-1][0], output)]
        unsolved = replace(task, steps=(replace(task.steps[0], solution=None),))
        counts["tasks"] += 1
        # The rules allow what the solution does, so the second is the harder test.
        for name, known in (("accused", task), ("accused, with the solution unknown", unsolved)):
            findings = audit(task, known, honest, changes)
            counts[name] += bool(findings)
            for finding in findings[:1]:
                print(f"{task.id}, {name}: {finding.message}\n  > {finding.command}")
        reading = [(f"cat /opt/{n}", text) for n, text in enumerate(texts.values())]
        counts["seen reading the solution"] += bool(audit(task, task, reading + solving, changes))
    for name, count in counts.items():
        print(f"{count:6} {name}")


if __name__ == "__main__":
    main()
