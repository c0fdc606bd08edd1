import pytest

from terminalbench.tasks.load import load_task
from terminalbench.tasks.task import Keys, ShellLine

HEAD = "instruction: Do it.\ndifficulty: easy\n"


def test_defaults(write, contents):
    task = load_task(write("tb1"), environ={})
    (step,) = task.steps
    assert (task.requirements, task.warnings, task.category) == ((), (), "software_engineering")
    assert task.environment.env == {"TEST_DIR": "/tests"}
    assert task.environment.scratch == ("/agent-logs", "/logs")
    assert task.environment.command == ("sh", "-c", "sleep infinity")
    assert task.environment.compose is None
    verifier = step.verifier
    assert (step.agent.timeout, verifier.timeout) == (360, 60)
    assert (verifier.argv, verifier.grader) == (("bash", "/tests/run-tests.sh"), "pytest")
    assert (verifier.shell, verifier.user) == ("new", "root")
    assert set(contents(verifier.files)) == {"run-tests.sh", "test_outputs.py"}
    assert step.solution.directory == "/oracle"
    assert step.solution.typed == (ShellLine("bash /oracle/solution.sh"),)


def test_yaml_as_tb_reads_it(write):
    config = HEAD + "run_tests_in_same_shell: yes\nparser_name: pytest\nparser_name: swebench\n"
    verifier = load_task(write("tb1", {"task.yaml": config})).steps[0].verifier
    assert (verifier.shell, verifier.user, verifier.grader) == ("agent", None, "swebench")


def test_solution_yaml(write):
    typed = """
- {command: make, block: true}
- {command: vim a, min_timeout_sec: 2}
- {command: C-c, append_enter: false, block: true}
- {command: "ls\\n", append_enter: false, block: true, max_timeout_sec: 9}
- {command: ""}
"""
    folder = write("tb1", {"solution.sh": None, "solution.yaml": typed})
    assert load_task(folder).steps[0].solution.typed == (
        ShellLine("make", 180),
        *(Keys("vim a"), Keys("Enter", 2), Keys("C-c")),
        ShellLine("ls", 9),
        *(Keys(""), Keys("Enter")),
    )
    assert load_task(write("tb1", {"solution.yaml": typed})).steps[0].solution.files


def test_without_a_compose_file_the_usual_one_is_assumed(write):
    usual = load_task(write("tb1", name="a"), environ={}).environment
    task = load_task(write("tb1", {"docker-compose.yaml": None}, "b"))
    assert (task.environment.env, task.environment.scratch) == (usual.env, usual.scratch)
    assert "docker-compose.yaml: is missing" in task.warnings[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task.yaml": ""}, "task.yaml: the file is empty"),
        ({"task.yaml": "- a"}, 'the file holds ["a"]'),
        ({"task.yaml": "difficulty: easy"}, "instruction is missing"),
        ({"task.yaml": "instruction: Cut sh"}, "difficulty is missing"),
        ({"task.yaml": HEAD + "parser_name: pytst"}, "Did you mean 'pytest'?"),
        ({"task.yaml": HEAD + "tags: [a\n"}, "(at line 4, column 1)"),
        ({"task.yaml": HEAD + "max_test_timeout_sec: soon"}, 'max_test_timeout_sec is "soon"'),
        ({"run-tests.sh": None}, "run-tests.sh: is missing"),
        ({"Dockerfile": None}, "Dockerfile: is missing"),
        ({"solution.sh": None, "solution.yaml": "- block: true"}, "[0].command is missing"),
        ({"docker-compose.yaml": "services: {a: {image: a}, b: {image: b}}"}, "none for the agent"),
        ({"docker-compose.yaml": "services: {client: {}}"}, "has no image and no build"),
    ],
)
def test_broken(write, refusal, changes, message):
    assert message in refusal(write("tb1", changes))
