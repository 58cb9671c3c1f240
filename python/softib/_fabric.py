"""Drives the `softib` executable."""

from __future__ import annotations

import json
import os
import secrets
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from typing import Any, Literal, Union

Word = Union[str, int, "os.PathLike[str]"]

_FOLDER_VARIABLES = ("SOFTIB_DIR", "XDG_RUNTIME_DIR", "TMPDIR")

# The fabric ends when this shell's input does, so it cannot outlive a test run that is killed.
_HOLDER = """
name=$1; shift
"$0" up --fabric "$name" "$@" || exit
echo up; read -r _; exec "$0" down --fabric "$name"
"""


class CommandError(subprocess.CalledProcessError):
    """A command has failed. The message includes its standard error."""

    def __str__(self) -> str:
        return f"{super().__str__()}\n{self.stderr}"


def executable() -> str:
    """The `softib` that was installed with this module, unless the variable SOFTIB names another."""
    if "SOFTIB" in os.environ:
        return os.environ["SOFTIB"]
    for file in metadata.files("softib") or []:
        if file.name == "softib":
            return os.path.normpath(file.locate())
    raise FileNotFoundError("the softib package has no executable; install its wheel again")


def _options(**values: object) -> list[str]:
    given = {name: value for name, value in values.items() if value is not None and value is not False}
    return [
        "--" + name.replace("_", "-") + ("" if value is True else f"={value}")
        for name, value in given.items()
    ]


def _words(words: Sequence[Word]) -> list[str]:
    if isinstance(words, str):
        raise TypeError(f"expected a list of words, such as {words.split()!r}, and not one string")
    for word in words:
        if not isinstance(word, (str, int, os.PathLike)):
            raise TypeError(f"{word!r} is not a word; give each word as an argument of its own")
    return [os.fsdecode(word) if isinstance(word, os.PathLike) else str(word) for word in words]


def _signal_group(process: subprocess.Popen[str], number: int) -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)


class Fabric:
    """A fresh fabric, which ends with `close` or with its `with` block.

    The arguments are the options of `softib up`. With `hosts`, it is a cluster of separate
    machines, `host0`, `host1` and so on. Give any other options in `options`.
    """

    def __init__(
        self,
        *,
        hosts: int | Literal["all"] | None = None,
        topology: Word | None = None,
        adapter: Word | None = None,
        link_layer: Literal["infiniband", "ethernet"] | None = None,
        options: Sequence[str] = (),
    ) -> None:
        self.name = f"python-{secrets.token_hex(6)}"
        """What `softib --fabric` takes."""
        self._executable = executable()
        # A test may go on to change TMPDIR or its working folder, which must not lose the fabric.
        self._folder = os.path.abspath(next(filter(None, map(os.getenv, _FOLDER_VARIABLES)), "/tmp"))
        self._programs: list[subprocess.Popen[str]] = []
        shape = _options(hosts=hosts, topology=topology, adapter=adapter, link_layer=link_layer)
        self._holder = self._spawn(
            ["sh", "-c", _HOLDER, self._executable, self.name, *shape, *_words(options)], subprocess.PIPE
        )
        assert self._holder.stdout
        if not self._holder.stdout.readline():
            self._finish(self._holder, check=True)

    def __enter__(self) -> Fabric:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Kills the programs that are still running, and stops the fabric."""
        while self._programs:
            with self._programs.pop() as program:
                _signal_group(program, signal.SIGKILL)
        if self._holder.returncode is None:
            self._finish(self._holder, check=True)

    def start(
        self,
        *command: Word,
        host: str | None = None,
        explain: bool = False,
        strict: bool | int = False,
        env: Mapping[str, str] | None = None,
        options: Sequence[str] = (),
    ) -> subprocess.Popen[str]:
        """Starts a program in the background, with its output in pipes.

        `host` is `--node`, and `strict` may be a seed. `env` has variables to add to this
        process's own. Give any other options of `softib run` in `options`.
        """
        flags = _options(node=host, explain=explain, strict=strict)
        line = self._line("run", *flags, *_words(options), "--", *command)
        program = self._spawn(line, env=env)
        self._programs.append(program)
        return program

    def run(
        self,
        *command: Word,
        host: str | None = None,
        explain: bool = False,
        strict: bool | int = False,
        env: Mapping[str, str] | None = None,
        options: Sequence[str] = (),
        check: bool = True,
        timeout: float | None = 60,
    ) -> subprocess.CompletedProcess[str]:
        """Runs a program to its end, as `start` would start it.

        It raises `CommandError` if the program fails, unless `check` is false. After `timeout`
        seconds it kills the program and raises `subprocess.TimeoutExpired`.
        """
        program = self.start(*command, host=host, explain=explain, strict=strict, env=env, options=options)
        try:
            return self._finish(program, check, timeout)
        finally:
            _signal_group(program, signal.SIGKILL)

    @contextmanager
    def fault(self, kind: str, target: str | None = None, **settings: object) -> Iterator[int]:
        """Injects a fault for the length of a `with` block, and gives its id.

        The arguments are those of `softib fault add`. Write the setting `for` as `for_`.
        """
        words = [
            f"{name.rstrip('_')}={str(value).lower() if isinstance(value, bool) else value}"
            for name, value in settings.items()
        ]
        number = int(self._ask("fault", "add", "--", kind, *([] if target is None else [target]), *words))
        try:
            yield number
        finally:
            try:
                self._ask("fault", "clear", number)
            except CommandError as error:
                # It may have ended by itself.
                if f"there is no fault {number}" not in error.stderr:
                    raise

    def status(self) -> dict[str, Any]:
        """What `softib status --json` prints."""
        status: dict[str, Any] = json.loads(self._ask("status", "--json"))
        return status

    def _line(self, action: str, *words: Word) -> list[str]:
        if self._holder.returncode is not None:
            raise ValueError("the fabric has been closed")
        return [self._executable, action, "--fabric", self.name, *_words(words)]

    def _ask(self, action: str, *words: Word) -> str:
        return self._finish(self._spawn(self._line(action, *words)), check=True).stdout

    def _spawn(
        self, line: list[str], stdin: int = subprocess.DEVNULL, env: Mapping[str, str] | None = None
    ) -> subprocess.Popen[str]:
        return subprocess.Popen(
            line,
            env={**os.environ, **(env or {}), "SOFTIB_DIR": self._folder},
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )

    @staticmethod
    def _finish(
        process: subprocess.Popen[str], check: bool, timeout: float | None = None
    ) -> subprocess.CompletedProcess[str]:
        stdout, stderr = process.communicate(timeout=timeout)
        if check and process.returncode:
            raise CommandError(process.returncode, process.args, stdout, stderr)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
