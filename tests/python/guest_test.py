"""What a session leaves alone in the process that holds it, and how it ends."""

import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support import LLAMA, ROOT, children, fixture_data, is_running, opened, take_step, wait_until

from spillway import Error, Refusal


def status(key):
    return re.search(rf"{key}:\s*(\w+)", Path("/proc/self/status").read_text())[1]


def surroundings():
    environment = subprocess.run(["env"], capture_output=True, check=True).stdout  # os.environ misses C's changes.
    caught = int(status("SigCgt"), 16) & (2**31 - 1)  # The C library takes a later one for its threads.
    return environment, caught, status("SigIgn"), os.sched_getaffinity(0), children()


@pytest.mark.parametrize("nproc", [1, 2])
def test_the_process_is_left_as_it_was(nproc):
    before = surroundings()
    with opened(nproc=nproc) as session:
        take_step(session)
        assert surroundings()[:-1] == before[:-1]
    assert surroundings() == before
    session.close()
    with pytest.raises(Error, match="closed"):
        take_step(session)


@pytest.mark.parametrize("by_collector", [False, True])
def test_the_memory_is_given_back(by_collector):
    before = int(status("VmRSS"))
    session = opened(ROOT / "tools/bench/models/llama-35m", from_scratch=True, seq_len=16, batch=1)
    taken = int(status("VmRSS")) - before
    session = None if by_collector else (session.close(), session)
    assert taken > 400 * 1024
    assert int(status("VmRSS")) - before < taken / 5


@pytest.mark.parametrize("nproc", [1, 2])
def test_ctrl_c_ends_a_pass_and_the_session_goes_on(nproc, monkeypatch):
    with opened(nproc=nproc, micro_batch=1, seq_len=256) as session:
        undisturbed = session.forward_backward(fixture_data()).loss, session.optim_step(lr=0).grad_norm
        session.forward_backward(fixture_data())
        wait = session._caller.wait
        replies = []

        def wait_and_press(*arguments):
            monkeypatch.setattr(session._caller, "wait", wait_and_note)
            # The timer's thread runs only if the pass has released the GIL.
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            wait(*arguments)

        def wait_and_note(*arguments):
            wait(*arguments)
            replies.append(session._caller._replies[0])

        monkeypatch.setattr(session._caller, "wait", wait_and_press)
        with pytest.raises(KeyboardInterrupt):
            session.forward_backward(fixture_data()[-1:] * 20_000)
        assert replies[0].error is not None, "the pass ran to its end"
        with pytest.raises(Refusal, match="no gradients"):
            session.optim_step()
        assert take_step(session) == undisturbed


@pytest.mark.parametrize("during_a_call", [False, True])
def test_a_ranks_death_is_an_exception(during_a_call):
    with opened(nproc=2) as session:
        workers = children()
        (second,) = (rank for rank in workers if b"SPILLWAY_RANK=1" in Path(f"/proc/{rank}/environ").read_bytes())
        threading.Timer(0.5 * during_a_call, os.kill, (second, signal.SIGKILL)).start()
        with pytest.raises(Error, match="rank 1 was killed by signal 9"):
            session.forward(fixture_data()[-1:] * 20_000)
        assert not any(map(is_running, workers))
        with pytest.raises(Error, match="closed, because rank 1"):
            take_step(session)


def test_a_stalled_rank_is_an_exception():
    with opened(nproc=2, timeout=5) as session:
        os.kill(children()[-1], signal.SIGSTOP)
        with pytest.raises(Error, match=r"stalled|frozen"):
            take_step(session)
    assert not children()


def test_ranks_end_with_a_killed_parent():
    script = f"import spillway; s = spillway.Session({str(LLAMA)!r}, device='cpu', nproc=2); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        workers = children(parent.pid)
        parent.kill()
    assert len(workers) == 2
    wait_until(lambda: not any(map(is_running, workers)))


@pytest.mark.parametrize("nproc", [1, 2])
def test_python_exits_cleanly_with_a_session_open(nproc):
    script = f"import spillway; s = spillway.Session({str(LLAMA)!r}, device='cpu', nproc={nproc}, notify=None)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_under_torchrun_training_alone_has_to_be_asked_for(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(Refusal, match="torchrun"):
        opened()
    opened(nproc=1).close()


def test_it_shares_a_gpu_with_pytorch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    theirs = torch.arange(1024.0, device="cuda")
    with opened() as session:
        expected = take_step(session)
    with opened(device="cuda", precision="fp32") as session:
        assert take_step(session) == pytest.approx(expected, rel=1e-3)
        assert (theirs + 1).sum().item() == 1024 * 1025 / 2
    assert theirs.sum().item() == 1024 * 1023 / 2
