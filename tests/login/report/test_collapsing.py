import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from project import REPOSITORY

import jobctl
from jobctl.login.report import collapsing

NESTED = b"\r 0%\n\r eval 1\x1b[A\n\r eval 2\x1b[A\n\r       \x1b[A\r 50%\r 100%\n"


@pytest.fixture
def logs(project):
    """The folder of a finished attempt with two ranks."""
    shutil.copytree(REPOSITORY / "tests/core/store/format-1", project.home / "runs")
    return next((project.home / "runs").iterdir()) / "attempts/1"


def printed(**options):
    return "".join(piece.text for piece in jobctl.logs(**options) if not piece.from_supervisor)


def collapsed(*blocks):
    lines = collapsing.Lines()
    ended = []
    for block in blocks:
        ended += lines.feed(block)
    return ended + lines.finish()


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (b"a\n\n\r 1%\r 2%\nb", ["a", "", " 2%", "b"]),
        (b"windows\r\nlines\r\n", ["windows", "lines"]),
        (b"1%\r2%\r", ["2%"]),
        (b"\r 9%\r   \rsaved\n", ["saved"]),
        ("\r█\r██\n".encode(), ["██"]),
        (NESTED, [" 0%", " 100%"]),
    ],
)
def test_a_bar_leaves_its_last_state_however_it_arrives(written, shown):
    assert collapsed(written) == shown
    assert collapsed(*(bytes([byte]) for byte in written)) == shown


def test_raw_leaves_the_log_as_written(project, logs):
    written = b"\x1b[31mred\x1b[0m\n\r 1%\r 2%"
    (logs / "rank-0.log").write_bytes(written)
    assert project.cli("logs").stdout == "red\n 2%\n"
    assert project.json("logs") == {"lines": ["red", " 2%"]}
    assert subprocess.check_output([sys.executable, "-m", "jobctl", "logs", "--raw"]) == written


def test_the_tail_counts_a_bar_as_one_line_wherever_a_block_ends(logs):
    for padding in range(12):
        bar = b"\r eval\x1b[A\n" * 20_000 + b"\r" + b"x" * padding
        (logs / "rank-0.log").write_bytes(b"first\nsecond\n" + bar + b"!\nlast\n")
        assert printed(lines=3).splitlines() == ["second", "x" * padding + "!", "last"]


def test_the_tail_of_an_endless_bar_reads_only_the_end_and_says_so(logs, monkeypatch):
    with (logs / "rank-0.log").open("wb") as log:
        log.write(b"first\n")
        log.seek(1 << 30)
        log.write(b"\r 98%" * 50_000 + b"\r 99%\nlast\n")
    sizes = []
    pread = os.pread

    def counting_pread(fd, size, offset):
        sizes.append(size)
        return pread(fd, size, offset)

    monkeypatch.setattr(os, "pread", counting_pread)
    assert printed(lines=50) == " 99%\nlast\n"
    assert 0 < sum(sizes) < 3 << 20
    assert "earlier lines lie behind a long progress bar" in next(jobctl.logs(lines=50)).text


def test_all_ranks_shows_a_repeated_line_once(project, logs):
    for rank in range(4):
        own = {0: "step 1\n", 2: "[rank2]: ValueError\n"}.get(rank, "")
        late = "" if rank == 2 else f"[rank{rank}]: lost a peer\n"
        (logs / f"rank-{rank}.log").write_text(f"10:00:0{rank} loading\n{own}{late}")
    assert project.cli("logs", "-a").stdout.splitlines() == [
        "[0-3] 10:00:00 loading",
        "[0]   step 1",
        "[0-1,3] lost a peer",
        "[2]   ValueError",
    ]
    assert printed(all_ranks=True, lines=1) == "[0-1,3] lost a peer\n[2]   ValueError\n"
    assert "does not go with" in project.cli("logs", "-a", "--rank", 1, code=2).stderr


@given(st.lists(st.lists(st.sampled_from("abcd"), max_size=8), min_size=1, max_size=5))
def test_merging_keeps_every_ranks_lines_in_their_order(lines_by_rank):
    unmerged = [[] for _ in lines_by_rank]
    for line in collapsing.across_ranks(dict(enumerate(lines_by_rank))):
        label, text = line.split()
        for part in label.strip("[]").split(","):
            for rank in range(int(part[0]), int(part[-1]) + 1):
                unmerged[rank].append(text)
    assert unmerged == lines_by_rank


def test_following_hands_over_a_bar_while_it_is_drawn_and_prints_it_once(project):
    project.script(
        """
        import os, time
        print("start\\n\\r 1%", end="", flush=True)
        while not os.path.exists("seen"):
            time.sleep(0.05)
        print("\\r 100%", end="")
        """
    )
    project.submit(local=True)
    unfinished = []

    def see(line):
        unfinished.append(line.strip())
        if line.strip():
            project.write("seen", "")

    assert printed(follow=True, on_unfinished=see) == "start\n 100%\n"
    assert next(line for line in unfinished if line) == "1%"
