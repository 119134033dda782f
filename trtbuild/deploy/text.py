"""Users' text inside the scripts and sources of an export."""

from trtbuild.deploy.bundle import text_file
from trtbuild.support.content import File


def quoted(text: str) -> str:
    """A string literal, for Protobuf's text format or for C++."""
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}" for byte in text.encode())
    return f'"{"".join(escaped)}"'


def one_line(text: str) -> str:
    return " ".join(text.split())


def shell_script(comment: str, words: list[str]) -> File:
    """Runs a command in the script's own folder, with the script's arguments after `words`, which are shell text."""
    command = " \\\n  ".join([f"exec {words[0]}", *words[1:], '"$@"'])
    return text_file("#!/bin/sh", f"# {one_line(comment)}", 'cd "$(dirname "$0")" || exit', command)
