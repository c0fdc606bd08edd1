"""Our own builder and BuildKit make the same files and settings of the same Dockerfile."""

import json
import subprocess
import uuid

import pytest

from support.docker import docker, docker_environ, open_docker
from support.images import BASE, ensure_base
from support.tasks import harbor_task
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.commands import run
from terminalbench.sandbox.native.store import NativeImages
from terminalbench.sandbox.protocol import Command
from terminalbench.tasks.load import load_task

pytestmark = [pytest.mark.other_users, pytest.mark.slow]

CONTEXT = {
    **dict.fromkeys(["plain", "a b", "x1.txt", "x2.txt", "xa.txt", ".dot.txt", "run.sh"], "text"),
    **dict.fromkeys(["tree/.hidden", "tree/deep/file", "tree/deep/gone.log", "two/file"], "inner"),
    "tree/kept.log": "",
    ".dockerignore": "**/*.log\n!tree/kept.log\nDockerfile\n",
}
LINKS = {
    "tree/link": "deep/file",
    "tree/dangling": "/nowhere",
    "to-tree": "tree",
    "to-file": "plain",
}

WORDS = r"""
ARG GIVEN=default EMPTY= UNSET
ARG TARGETARCH
ARG DERIVED="${GIVEN}-x y"
ENV A=1 B="two  words" C='$A' D=\$A E=a\ b
ENV A=2 OLD=$A F="${UNSET:-d e}" G=${EMPTY:-empty} H=${A:+set}${UNSET:+no} I="\a\"\\\$"
ENV J=$A$B.$ K=${UNSET:-${A}'q'} L="it's" M=$1x N=a=b PATH=/t/bin:$PATH
ENV LEGACY  some "quoted"   $A words
ENV LONG=a \
    # A comment.
    LONGER=b
LABEL "a.b"="$A c" plain=d
EXPOSE 80 53/UDP 9000-9002
VOLUME /t/volume ["not-json"
VOLUME ["/t/v $A"]
STOPSIGNAL SIGINT
HEALTHCHECK --interval=1m30s --retries=2 CMD test $A = 2
WORKDIR /t
WORKDIR $GIVEN/../"one two"
RUN env | sort > env && echo '$A' "$A" > shell && mkdir /t/volume && echo kept > /t/volume/file
RUN ["/bin/sh", "-c", "echo \"$0\" $$ > exec", "$A"]
SHELL ["/bin/bash", "-e", "-c"]
RUN echo ${BASH_VERSION:+bash} $(umask) > bash
CMD echo $A
ENTRYPOINT ["env"]
"""
COPIES = r"""
WORKDIR /t
COPY plain renamed
COPY plain new/folder/
COPY plain new/folder
COPY plain new/other/name
COPY tree tree
COPY tree/ two merged/
COPY ["a b", "with space/"]
COPY x?.txt x[0-9].txt single/
COPY x[^0-9].txt negated/
COPY *.txt star/
COPY t*/deep t*/file folders/
COPY nothing* plain optional/
COPY to-file to-tree followed/
COPY to-tree/deep/file through/
COPY ../../plain /t/../t/clamped
ADD plain tree added/
COPY . all
ARG NAME=run OWNER=ann
COPY $NAME.sh ${NAME}/
COPY --chown=$OWNER tree owned/deep/
COPY --chown=7 plain number
COPY --chown=7:staff plain group
COPY --chown=ann:9 tree/deep tree/
COPY --chmod=750 --chown=ann plain moded
COPY --chmod=700 tree new/
RUN mkdir -m 700 real && ln -s /t/real absolute && ln -s ../../../../t/real up \
    && ln -s /t/made/later dangling && ln -s /t/renamed real/plain && ln -s real/target last \
    && ln -s / root && mkdir -p over/deep && chown -R 5:5 over && chmod 700 over over/deep
COPY plain absolute
COPY x1.txt up/
COPY x2.txt dangling/
COPY xa.txt last
COPY run.sh root/../../t/rooted
COPY tree over
USER ann
WORKDIR /t/anns/app
COPY plain .
RUN id > id && echo $HOME >> id && echo works > /dev/stderr
USER 77
WORKDIR /t/numbered
RUN id -u > id && id -g >> id
USER ann:staff
WORKDIR /t/grouped
RUN id > id
"""
COMMANDS = r"""
RUN mkdir -p /t/gone/deep /t/renewed/old /t/moved && cd /t && echo a > file && ln file hard \
    && mkfifo fifo && chmod 4755 file && chmod 2775 moved && touch moved/file && chmod 751 /etc
RUN cd /t && rm -r gone renewed /usr/bin/yes && mkdir renewed && mv moved there && touch /etc/new
RUN (sleep 0.3; touch /t/late) & setsid sh -c 'sleep 0.3; touch /t/later' & true
RUN sleep 0.4; (echo 1.2.3.4 kept >> /etc/hosts; echo kept >> /etc/resolv.conf) 2>/dev/null; true
RUN ! grep kept /etc/hosts /etc/resolv.conf && touch /dev/shm/a /tmp/a && ls / > /t/top
WORKDIR /t/removed
RUN rmdir /t/removed && ! test -e /dev/shm/a
RUN pwd > /t/pwd
"""
STAGES = rf"""
ARG INHERITED=yes
ENV FIRST=1
CMD ["first"]
RUN mkdir -p /s/folder && cd /s/folder && echo a > file && ln file hard && ln -s $PWD/file link \
    && chown -h 5:6 file link && chmod 2750 file && ln -s /etc/group /s/outer
FROM {BASE} AS Unused
RUN false
FROM scratch AS bare
COPY plain /bare/
FROM first AS second
RUN echo $FIRST > /s/second
FROM first
COPY --from=0 /s/folder /t/folder
COPY --from=SECOND --chown=ann /s/sec* /s/outer /s/folder/link /t/
COPY --from=bare / /t/
COPY --from={BASE} /etc/passwd /t/
ENTRYPOINT sleep 9
"""
# Docker 20.10 lacks these forms, or does otherwise than later versions.
RECENT = r"""
ARG NAME=world
WORKDIR /t
RUN <<END
echo "$NAME" > script
echo two >> script
END
RUN <<"END"
#!/usr/bin/perl
open F, ">program"; print F "$0 $ENV{NAME}";
END
RUN cat <<ONE > one && cat <<-'TWO' > two
$NAME
ONE
	$NAME
	TWO
COPY <<END expanded
"$NAME" '${NAME}' \$NAME a\\b
END
COPY --chmod=755 <<-'A' <<B.txt ./
	$NAME \n
	A
b
B.txt
COPY nothing* none/
ENV SET= ONLY_UNSET=${SET-a}${UNSET-b} NAME=env
ENV ALSO=${SET+c}${SET:+d}
ARG NAME=again
RUN echo $NAME > name && mkfifo fifo
COPY plain dot/.
FROM first
COPY --from=first /t/fifo /s/
"""
NEWEST = r"""
WORKDIR /t
COPY --chmod=u+x plain program
COPY --chmod=4750 --chown=ann plain set-uid
COPY --chmod=go-r,a+X,u=rwx tree symbols
COPY --chmod=750 plain parents/of/it
"""
REFUSED = [
    "COPY missing /",
    "COPY tree/deep/gone.log /",
    "COPY missing/* /t/",
    "COPY tree /etc/passwd",
    "RUN mkdir -p /t/two/file\nCOPY two /t/two",
    "RUN mkdir /t /u && ln -s /u /t/deep\nCOPY tree /t",
    "RUN ln -s loop /loop\nCOPY plain /loop/",
    "WORKDIR /etc/passwd/below",
    "USER nobody-here\nRUN true",
    'RUN ["absent"]',
]
LISTING = r"""
ls /usr/bin
find /t /s /etc /tmp /home ! -path '/etc/host*' ! -name resolv.conf ! -name mtab \
    \( -type f -printf '%p %U:%G %m %n ' -exec sh -c 'tr "\n" "|" < "$0"; echo' {} \; \
    -o -printf '%p %U:%G %m %y %l\n' \) 2>/dev/null
"""
SETTINGS = "Cmd Entrypoint Env ExposedPorts Healthcheck Shell StopSignal User Volumes WorkingDir"


@pytest.fixture
async def daemon(monkeypatch):
    """Docker's major version. It has the base image, and buildah is kept from building."""
    backend = await open_docker()
    await ensure_base(backend)
    await backend.close()
    monkeypatch.delattr(NativeImages, "_build_with_buildah")
    return int(docker("version", "--format={{.Server.Version}}").partition(".")[0])


def task_with(folder, steps):
    files = {f"environment/{name}": text for name, text in CONTEXT.items()}
    files["environment/Dockerfile"] = f"FROM {BASE} AS first\n{steps}\n"
    harbor_task(folder, dockerfile=steps, environment='network_mode = "no-network"', files=files)
    for name, target in LINKS.items():
        (folder / "environment" / name).symlink_to(target)
    (folder / "environment/run.sh").chmod(0o755)
    return load_task(folder).environment


def buildkit(folder, name):
    argv = ["docker", "buildx", "build", "--load", "--tag", name, folder / "environment"]
    return subprocess.run(argv, env=docker_environ(), capture_output=True, text=True)


def on_docker(name):
    """The image's files and settings. It is removed."""
    try:
        how = ("--rm", "--user=0", "--network=none", "--entrypoint=bash")
        listing = docker("run", *how, name, "-c", f"{LISTING}true")
        return lines(listing), settings(json.loads(docker("inspect", name))[0]["Config"])
    finally:
        docker("rmi", name)


def lines(listing):
    return sorted(line.strip() for line in listing.splitlines())


def settings(config):
    labels = {k: v for k, v in (config.get("Labels") or {}).items() if k in ("a.b", "plain")}
    return (
        {"WorkingDir": "/"}
        | labels
        | {key: config[key] for key in SETTINGS.split() if config.get(key)}
    )


@pytest.mark.parametrize(
    ("steps", "since"),
    [
        pytest.param(WORDS, 20, id="words"),
        pytest.param(COPIES, 20, id="copies"),
        pytest.param(COMMANDS, 20, id="commands"),
        pytest.param(STAGES, 20, id="stages"),
        pytest.param(RECENT, 26, id="here-documents", marks=pytest.mark.exhaustive),
        pytest.param(NEWEST, 28, id="modes", marks=pytest.mark.exhaustive),
    ],
)
async def test_an_image_is_what_buildkit_makes(native, daemon, tmp_path, steps, since):
    if daemon < since:
        pytest.skip(f"these forms need Docker {since}")
    environment, name = task_with(tmp_path, steps), f"example/{uuid.uuid4().hex}"
    built = buildkit(tmp_path, name)
    assert built.returncode == 0, built.stderr
    files, config = on_docker(name)
    assert len(files) > 10

    assert settings((await native.images.get(environment.image)).config) == config
    sandbox = await native.start(environment)
    assert lines((await run(sandbox, Command(("bash", "-c", LISTING), user="0"))).output) == files
    if steps in (COMMANDS, WORDS):  # Deletions and settings must outlast an export.
        await native.images.export(environment, tmp_path / "image.tar")
        docker(
            "tag", docker("load", "--quiet", "--input", tmp_path / "image.tar").split()[-1], name
        )
        assert on_docker(name) == (files, config)


@pytest.mark.exhaustive
@pytest.mark.parametrize("steps", REFUSED)
async def test_what_buildkit_refuses_is_the_tasks_fault(native, daemon, tmp_path, steps):
    environment = task_with(tmp_path, steps)
    assert buildkit(tmp_path, f"example/{uuid.uuid4().hex}").returncode
    with pytest.raises(Fault) as raised:
        await native.prepare(environment)
    assert raised.value.party is Party.TASK and steps.splitlines()[-1] in raised.value.message
