"""Mending a Terminal-Bench 1 task's tests changes its image only if the build reads them."""

import pytest

from support.tasks import write_files
from terminalbench.sandbox.image_names import full_name
from terminalbench.tasks.load import load_task

FILES = {
    "task.yaml": "instruction: Do it.\ndifficulty: easy",
    "run-tests.sh": "true",
    "tests/a.py": "",
    "data": "",
}


@pytest.mark.parametrize(
    ("line", "is_read"),
    [
        ("COPY data /app/tests", False),
        ('COPY --chmod=700 ["./data", "run-tests.sh", "/"]', False),
        ("COPY more/*.json /app/", False),
        ("COPY --from=other . /", False),
        ("RUN --mount=type=cache,target=/c true", False),
        ("COPY . /app", True),
        ("copy data \\\n  /tests/a.py /app/", True),
        ("ADD data/../tests /app", True),
        ("COPY t* /app", True),
        ("COPY data/$WHAT /app", True),
        ("RUN --mount=target=/c true", True),
    ],
)
def test_the_image_follows_the_tests_only_if_it_may_read_them(tmp_path, line, is_read):
    before = load_task(write_files(tmp_path, FILES | {"Dockerfile": f"FROM base\n{line}\n"}))
    image = full_name(before.environment.image)
    after = load_task(write_files(tmp_path, {"tests/a.py": "mended"}))
    assert (full_name(after.environment.image) != image) == is_read
    assert after.digest != before.digest
    assert "data" in {entry.path for entry in after.environment.image.context.entries}
