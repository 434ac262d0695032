"""Kills, and workers that share a study. `BLOCKLOOM_TEST_POSTGRES` is the URL of a database to test against."""

import os
import socket
import traceback
import uuid
from contextlib import ExitStack

import optuna
import pytest
import sqlalchemy
from spaces import DEPTH, space, start_worker

import blockloom as bl
from blockloom.searching.store import Store

POSTGRES = os.environ.get("BLOCKLOOM_TEST_POSTGRES")


def say(worker):
    """Let the worker go on, and return the name of the trial that it then starts."""
    worker.stdin.write("\n")
    return worker.stdout.readline().strip()


def states(storage, name="search"):
    return [trial.state.name for trial in optuna.load_study(study_name=name, storage=storage).trials]


def test_a_killed_study_keeps_its_finished_trials(tmp_path):
    with ExitStack() as stack:
        worker = start_worker(stack, tmp_path, trials=4)
        assert worker.stdout.readline() == "ready\n"
        assert [say(worker) for _ in range(3)] == ["trial-000", "trial-001", "trial-002"]
    again = []
    result = bl.search(space(), tmp_path, 4, maximize={"depth": lambda trained: again.append(trained.spec.name) or 1})
    assert again == ["trial-003", "trial-004"]
    assert [trial.status for trial in result.trials] == ["complete"] * 4
    assert states(f"sqlite:///{tmp_path}/study.db") == ["COMPLETE", "COMPLETE", "FAIL", "COMPLETE", "COMPLETE"]


def test_a_design_that_kills_its_worker_twice_has_failed_but_ctrl_c_never_counts(tmp_path, monkeypatch):
    def interrupt(trained):
        raise KeyboardInterrupt

    for is_kill in (False, False, True, True):
        with monkeypatch.context() as patch:
            if is_kill:
                patch.setattr(Store, "finish", lambda self, trial: None)
            with pytest.raises(KeyboardInterrupt):
                bl.search(space(), tmp_path, 2, maximize={"depth": interrupt})
    failed, complete = bl.search(space(), tmp_path, 2, maximize=DEPTH).trials
    assert (failed.number, failed.status, "killed twice" in failed.note) == (3, "failed", True)
    assert complete.status == "complete"


@pytest.mark.skipif(not POSTGRES, reason="BLOCKLOOM_TEST_POSTGRES names no PostgreSQL server")
def test_two_workers_share_a_study_through_postgresql(tmp_path):
    options = {"trials": 16, "storage": POSTGRES, "name": uuid.uuid4().hex}
    with ExitStack() as stack:
        first, second = workers = [start_worker(stack, tmp_path / name, **options) for name in "ab"]
        assert [worker.stdout.readline() for worker in workers] == ["ready\n"] * 2
        for worker in workers:  # they race to create the tables, the study and its first trial
            worker.stdin.write("\n")
        started = [worker.stdout.readline().strip() for worker in workers]
        for _ in range(5):
            for worker in workers:
                worker.stdin.write("\n")
            started += [worker.stdout.readline().strip() for worker in workers]
        started += [say(first) for _ in range(4)]
        first.stdin.close()  # every place is now taken, and one is freed when its worker dies
        second.kill()
        started += first.stdout.read().split()
        assert first.wait() == 0
    assert sorted(started) == [f"trial-{number:03}" for number in range(17)]

    result = bl.search(space(), tmp_path / "c", maximize=DEPTH, **options)
    assert len({trial.design for trial in result.trials}) == len(result.trials) == 16
    assert (tmp_path / "a" / "trials.csv").read_text() == (tmp_path / "c" / "trials.csv").read_text()
    url = sqlalchemy.make_url(POSTGRES).set(drivername="postgresql+psycopg").render_as_string(hide_password=False)
    assert sorted(states(url, options["name"])) == ["COMPLETE"] * 16 + ["FAIL"]
    optuna.delete_study(study_name=options["name"], storage=url)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@127.0.0.1:PORT/db",
        "postgresql://me@127.0.0.1:PORT/db?password=hunter2",
        "postgresql://me:a@hunter2@127.0.0.1:PORT/db",
        "postgresql://me:hunter2/db",
        "mysql://me:hunter2@127.0.0.1:PORT/db",
        "me:hunter2@127.0.0.1:PORT",
    ],
)
def test_a_password_reaches_no_message(tmp_path, url):
    with socket.socket() as closed:  # bound, so that it is ours, and refusing, since it does not listen
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(bl.BlockloomError) as caught:
            bl.search(space(), tmp_path, storage=url.replace("PORT", str(closed.getsockname()[1])))
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
