"""`target.python`: building in another Python, directly and through a real sshd on loopback."""

import ast
import getpass
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import pytest
from kit import PYRAMID, contents, convnet, pyramid, ran, with_plugin

import trtbuild
from trtbuild.runtime import launch, worker

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")


@pytest.fixture(scope="session")
def bare(tmp_path_factory):
    """A Python with TensorRT-RTX and nothing else, at a path that a shell would take apart."""
    folder = tmp_path_factory.mktemp("bare") / "it's $(here) & `now`"
    venv.create(folder, symlinks=True)
    for each in Path(sysconfig.get_path("purelib")).glob("tensorrt_rtx*"):
        (next(folder.glob("lib/*/site-packages")) / each.name).symlink_to(each)
    return str(folder / "bin/python")


@pytest.fixture
def ssh(tmp_path):
    """The command that logs in to an sshd of this test's own."""
    if not SSHD:
        pytest.skip("sshd is not installed")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    if os.getuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    keys = [f"-oHostKey={tmp_path}/host", f"-oAuthorizedKeysFile={tmp_path}/user.pub", "-oPasswordAuthentication=no"]
    settings = ["-oListenAddress=127.0.0.1", "-oStrictModes=no", "-oPidFile=none", "-oUsePAM=yes", *keys]
    with subprocess.Popen([SSHD, "-De", "-f/dev/null", "-p", port, *settings], stderr=subprocess.PIPE) as server:
        assert any(b"Server listening" in line for line in server.stderr)
        trust = ["-o", "StrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null", "-oBatchMode=yes"]
        yield ["ssh", "-F", "none", *trust, "-qi", str(tmp_path / "user"), f"{getpass.getuser()}@127.0.0.1", "-p", port]
        server.terminate()


@pytest.fixture
def far(tmp_path):
    """The other side's temporary folder, and the words that choose it."""
    (folder := tmp_path / "far").mkdir()
    return folder, ["env", f"TMPDIR={folder}"]


def at(python):
    return f"target.python={json.dumps(python)}"


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def test_what_runs_on_the_device_is_python_38_and_imports_only_its_library():
    for name, text in launch.sources("server").items():
        nodes = list(ast.walk(ast.parse(text, name, feature_version=(3, 8))))
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        modules += [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
        assert all(
            each.startswith("trtbuild.device") or each.split(".")[0] in sys.stdlib_module_names for each in modules
        )


def test_a_bare_python_builds_the_same_engine_directly_and_over_ssh(project, bare, ssh, far):
    assert subprocess.run([bare, "-c", "import numpy"], capture_output=True).returncode
    project.write(pyramid(), inputs=PYRAMID, target="tensorrt")
    here = contents(project.build().output_dir, "model.engine")
    for index, python in enumerate([bare, [*ssh, *far[1], bare]]):
        result = project.build(at(python), f"cache_dir=cache{index}")
        assert contents(result.output_dir, "model.engine") == here and not ran(
            project.build(at(python), f"cache_dir=cache{index}")
        )
    assert not list(far[0].iterdir())


def test_a_script_that_greets_and_passes_its_words_through_a_shell_will_do(project, ssh):
    script = project.file("far/python", f'#!/bin/sh\necho Welcome\nexec {shlex.join(ssh)} {sys.executable} "$@"\n')
    script.chmod(0o755)
    assert project.write(target={"name": "tensorrt", "python": "far/python"}).build().engine.is_file()


@pytest.mark.parametrize(
    ("python", "expected"),
    [
        ("ssh -p 22 -4i key orin ~/v/python", "ssh -p 22 -4i key orin ~/v/python"),
        ("/bin/ssh orin -l me 'a b' ~x", "/bin/ssh orin -l me \"'a b'\" \"'~x'\""),
        ("sshpass -e ssh -- orin 'a;b'", "sshpass -e ssh -- orin \"'a;b'\""),
        ("docker run -i image 'a b'", "docker run -i image 'a b'"),
    ],
)
def test_only_words_that_a_shell_will_read_are_quoted(python, expected):
    assert launch.command(shlex.split(python))[:-2] == shlex.split(expected)


def test_a_python_plugin_is_sent_with_what_it_imports(project, bare, ssh):
    project.file("names/__init__.py", ""), project.file("names/ours.py", 'NAME = "Squash"')
    with_plugin(project, ('NAME = "Squash"', "from names.ours import NAME"))
    assert project.build(at([*ssh, bare])).engine.is_file()


def test_two_libraries_of_one_file_name_are_both_sent(project, bare):
    with_plugin(project)
    project.file("other/plugin.py", (project.folder / "plugin.py").read_text().replace("Squash", "Flatten2"))
    model = convnet("p = custom.Squash<gain=0.5>(t)  y = custom.Flatten2<gain=0.5>(p)")
    libraries = {"Squash": "plugin.py", "Flatten2": "other/plugin.py"}
    plugins = {op: {"library": path, "reference": "squash:run"} for op, path in libraries.items()}
    assert project.write(model, plugins=plugins, target="tensorrt").build(at([bare])).engine.is_file()


def test_the_command_is_in_no_record_and_is_no_drift(project, bare):
    trtbuild.release(project.write(target={"name": "tensorrt", "python": ["env", "WHO=me@orin", bare]}).recipe)
    assert not any(b"orin" in each.read_bytes() for each in [*project.out.glob("*.*"), project.folder / "net.lock"])
    assert project.cli("release", project.recipe, "--locked", "target.python=null").code == 0


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("os.abort()", "killed by signal 6"),
        (
            "os.kill(int(open(f'/proc/{os.getppid()}/stat').read().split()[3]), 9)",
            "connection to target.python was lost",
        ),
    ],
    ids=["crash", "lost"],
)
def test_a_failure_there_exits_5_and_leaves_nothing(project, ssh, far, fault, said):
    """The second fault ends the sshd process of this connection."""
    with_plugin(project, ("NAME =", f"import os, time\n{fault}\ntime.sleep(100)\nNAME ="))
    assert said in project.refusal(at([*ssh, "exec", *far[1], sys.executable]), "precision.default=fp32", code=5)
    assert eventually(lambda: not list(far[0].iterdir()))


def test_a_full_disk_there_exits_5_and_leaves_nothing(project, ssh, far):
    python = [*ssh, *far[1], "prlimit", "--fsize=100000", sys.executable]
    said = project.write(pyramid(), inputs=PYRAMID, target="tensorrt").refusal(at(python), code=5)
    assert "no space left" in said and not list(far[0].iterdir())


def test_a_connection_that_falls_silent_is_given_up(ssh, far, monkeypatch):
    monkeypatch.setattr(worker, "SILENT_SECONDS", 5)
    with worker.Session((*ssh, *far[1], sys.executable)) as session:
        assert session.ask("survey")["runtimes"]
        session._process.send_signal(signal.SIGSTOP)
        with pytest.raises(worker.Unreachable, match="Nothing came for 5 s"):
            session.ask("put", name="large", content=bytes(1 << 24))
    assert eventually(lambda: not list(far[0].iterdir()))


@pytest.mark.parametrize(
    ("python", "code", "said"),
    [
        ("ssh orin python3", 2, "a command as a list"),
        (["sh", "-c", "echo no such image >&2; exit 125"], 5, "no such image"),
        (["sh", "-c", f'exec {sys.executable} "$@" </dev/null', "sh"], 5, "needs -i"),
    ],
)
def test_a_command_that_gives_no_python_is_named_before_calibration(project, python, code, said):
    assert said in project.write(target={"name": "tensorrt", "python": python}).refusal(code=code)
    assert not list(project.folder.parent.glob("cache/**/statistics"))


def test_check_does_not_run_the_command(project):
    project.write(target={"name": "tensorrt", "python": ["sh", "-c", "touch ran"]})
    said = project.cli("check", project.recipe)
    assert said.code == 0 and "does not run" in said.err and not Path("ran").exists()
    assert project.cli("build", project.recipe).code == 5 and Path("ran").exists()


def test_a_python_without_tensorrt_is_named(project, tmp_path):
    venv.create(tmp_path / "empty", symlinks=True)
    said = project.write(target="tensorrt").refusal(at(str(tmp_path / "empty/bin/python")), code=5)
    assert "No usable TensorRT is installed for target.python" in said


def test_a_jetson_gets_an_engine_only_through_its_python(project, bare):
    assert project.write(target="jetson_orin").build().engine is None
    assert "cannot build for jetson_orin" in project.cli("build", project.recipe, at(bare)).err
    assert project.build(at(bare), "target.engine=false").engine is None
