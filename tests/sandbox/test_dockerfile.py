"""A Dockerfile is read as Docker reads it, and changed only where a builder needs that."""

import pytest

from terminalbench.sandbox.builders import (
    build_with_repairs,
    for_buildah,
    for_classic,
    needed_stages,
)
from terminalbench.sandbox.image_names import base_images
from terminalbench.tasks.dockerfile import Dockerfile
from terminalbench.tasks.task import Build
from terminalbench.tasks.tree import Tree

TRICKY = """# syntax=docker/dockerfile:1
ARG TAG=1
from a.b/c:${TAG}
RUN echo '<<NO' "a <<NO" $((1 << 2)) <<<here \\
  # A comment, and an empty line.

  && true
RUN cat <<-'ONE' >a && cat << TWO
\tFROM inside
\tONE
# Kept.
WORKDIR /inside \\
TWO
COPY --chown=a:b ["a b", "/c d/"]
"""


@pytest.mark.parametrize("text", [TRICKY, "\ufeff" + TRICKY.replace("\n", "\r\n"), TRICKY.strip()])
def test_continued_lines_and_here_documents_belong_to_their_instruction(text):
    [stage] = Dockerfile.parse(text).stages
    first, second, copy = stage.steps
    assert first.rest.endswith("<<<here   && true") and not first.documents
    assert second.documents.replace("\r", "") == TRICKY[TRICKY.index("\tF") : TRICKY.index("COPY")]
    assert (copy.flag("chown"), copy.words) == ("a:b", ["a b", "/c d/"])


def test_what_needs_no_change_stays_as_it_was_written():
    without_comment = TRICKY.replace("  # A comment, and an empty line.\n\n", "")
    assert Dockerfile.parse(TRICKY).text == without_comment
    plain = 'FROM a\nWORKDIR /app\nCOPY . .\nRUN a \\\n  b\nCMD ["c"]\n'
    assert for_classic(Dockerfile.parse(plain), {}, {}, any_mode=True) == plain
    assert (
        for_buildah(Dockerfile.parse(plain), {}, {}).replace("ARG HOSTNAME=sandbox\n", "") == plain
    )


def test_a_directive_chooses_what_continues_a_line():
    [stage] = Dockerfile.parse("# escape=`\nFROM a\nRUN a `\n b \\\nRUN c").stages
    assert [step.rest for step in stage.steps] == ["a  b \\", "c"]


def test_an_argument_may_choose_the_base():
    text = "ARG A=one\nARG B=${A}/b C\nFROM a.b/$B AS First\nFROM ${C:-first}\nFROM a.b/${A}:1"
    assert base_images(Build(Tree(), text)) == ["a.b/one/b:latest", "a.b/one:1"]
    assert base_images(Build(Tree(), text, {"A": "two", "C": "c.d/e"})) == [
        *("a.b/two/b:latest", "c.d/e:latest", "a.b/two:1")
    ]


def test_the_user_of_a_base_image_or_an_earlier_stage_owns_the_working_directory():
    dockerfile = Dockerfile.parse(
        "FROM a AS One\nFROM one\nWORKDIR ${X:-/a/b}/c\nCOPY --from=0 x y"
    )
    assert for_classic(dockerfile, {}, {"a": "ann"}, any_mode=True).splitlines()[2:] == [
        "FROM a AS one",
        "FROM one AS stage-1",
        'COPY --from=tbench-empty --chown=ann ["/empty", "${X:-/a/b}/"]',
        'COPY --from=tbench-empty --chown=ann ["/empty", "${X:-/a/b}/c/"]',
        "WORKDIR ${X:-/a/b}/c",
        "COPY --from=one x y",
    ]


@pytest.mark.parametrize(
    ("target", "names"),
    [(None, "a stage-1 stage-5"), ("C", "c"), ("d", "a stage-1 c d"), ("e", "a e")],
)
def test_only_the_stages_that_may_be_used_are_built(target, names):
    text = (
        "FROM x AS A\nFROM a\nFROM x AS c\nFROM x-$Y AS d\nFROM x AS e\nRUN --mount=from=A,dst=/ z"
    )
    dockerfile = Dockerfile.parse(f"{text}\nFROM x\nCOPY --from=1 . .")
    assert [stage.name for stage in needed_stages(dockerfile, {}, target).stages] == names.split()


@pytest.mark.parametrize("step", ["COPY missing /", "COPY missing no* /", "RUN ls no*"])
async def test_a_step_that_buildkit_would_fail_too_is_not_tried_again(step):
    tried = []

    async def build(text):
        tried.append(text)
        raise LookupError(f'STEP 2/2: {step}\ncopier: stat: "x": no such file or directory')

    with pytest.raises(LookupError):
        await build_with_repairs(f"FROM a\n{step}", build, LookupError)
    assert len(tried) == 1
