"""Help with typing: completion in a real shell, and guesses at a slip."""

import shlex
import subprocess

import pytest

from cacheproxy._cli import main


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("sevre", "'sevre' is not a command: did you mean serve? (see cacheproxy --help)"),
        ("pref", "did you mean prefetch?"),
        ("xyzzy", "'xyzzy' is not a command (see"),
        ("--verison", "did you mean --version?"),
        ("status --jsno", "did you mean --json? (see cacheproxy status --help)"),
        ("status -json", "did you mean --json?"),
        ("status --zzzzz", "'--zzzzz' is not an option (see"),
        ("status extra", "unrecognized arguments: extra"),
        (
            "run --cache_size=1GB -- true",
            "did you mean --cache-size?",
        ),
        ("run --cache 1GB -- true", "did you mean --cache-dir or --cache-size?"),
    ],
)
def test_a_slip_gets_the_nearest_name(capsys, line, said):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("mir", ["mirror"]),
        ("serve --cache-", ["--cache-dir", "--cache-size"]),
        ("serve --log-level w", ["warning"]),
        ("serve --config se", ["settings.toml"]),
    ],
)
def test_bash_completes_commands_flags_choices_and_files(capsys, tmp_path, line, offered):
    (tmp_path / "settings.toml").touch()
    assert main(["completion", "bash"]) == 0
    words = ["cacheproxy", *line.split()]
    script = f"""{capsys.readouterr().out}
        COMP_WORDS=({shlex.join(words)}) COMP_CWORD={len(words) - 1}
        [[ $(complete -p cacheproxy) =~ -F\\ ([^ ]+) ]] && ${{BASH_REMATCH[1]}}
        echo "${{COMPREPLY[@]}}"
    """
    ran = subprocess.run(["bash"], input=script, cwd=tmp_path, capture_output=True, text=True)
    assert sorted(ran.stdout.split()) == offered, ran.stderr
