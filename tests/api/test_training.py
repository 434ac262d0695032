import json
import math
import resource
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from tiny import mixture, stack

import blockloom as bl
from blockloom.cli import main
from blockloom.specs.kinds import AttentionSpec
from blockloom.training import Diverged, TaskSettings, Trainer, TrainingSettings, load_task
from blockloom.training.text import byte_tokenizer

NOISY = {"blocks.moe.router_jitter": 0.1, "blocks.dense.dropout": 0.1, "blocks.moe.balance_loss_weight": 0.1}
SHORT = {"steps": 6, "batch_size": 64, "length": 9, "pairs": 2, "eval_every": 2}
TEXT = "".join(f"{n} と {n + 1} は 隣です。\n" for n in range(150))


def same_weights(first, second):
    return all(
        torch.equal(a, b) for a, b in zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    )


def stop_at(words):
    def progress(message):
        if message.startswith(words):
            raise KeyboardInterrupt

    return progress


class TestTasks:
    def test_each_key_is_asked_once_and_its_answer_is_never_an_input(self):
        batch = load_task(TaskSettings(data="mqar", length=20, pairs=5), 16).batch(50, seed=1, step=2)
        for row, answers in zip(batch.ids.tolist(), batch.labels.tolist(), strict=True):
            listed = dict(zip(row[0:10:2], row[1:10:2], strict=True))
            asked = {row[at - 1]: answer for at, answer in enumerate(answers) if answer != -100}
            assert len(listed) == 5
            assert asked == listed
            assert not set(row[10:]) & set(listed.values())

    def test_the_scattered_tokens_are_the_labels_in_order(self):
        batch = load_task(TaskSettings(data="selective-copy", length=20, pairs=4), 9).batch(50, seed=1, step=2)
        assert torch.equal(batch.ids[batch.ids > 1].view(50, 4), batch.labels[:, -4:])
        assert (batch.labels[:, :-4] == -100).all()

    def test_batches_follow_the_seed_and_step_and_differ_from_held_out_ones(self):
        task = load_task(TaskSettings(), 64)
        batches = [task.batch(4, seed, step).ids for seed, step in ((0, 0), (0, 1), (1, 0), (2, 0))]
        batches += [next(task.held_out(split, 4)).ids for split in ("validation", "test")]
        assert len({tuple(row.tolist()) for batch in batches for row in batch}) == 24
        assert torch.equal(task.batch(4, 0, 1).ids, batches[1])

    def test_a_texts_end_is_scored_once_and_never_trained_on(self, tmp_path):
        (tmp_path / "t").write_text("a" * 900 + "b" * 50 + "c" * 50)
        task = load_task(TaskSettings(data=str(tmp_path / "t"), length=16), 256)
        assert set(task.batch(5000, 0, 0).ids.unique().tolist()) == {ord("a")}
        for split, letter in (("validation", "b"), ("test", "c")):
            scored = torch.cat([batch.targets for batch in task.held_out(split, 3)])
            assert scored.tolist() == [ord(letter)] * 49

    def test_a_text_as_windows_saves_it_is_the_same_text(self, tmp_path):
        clean, saved = tmp_path / "clean.txt", tmp_path / "日本語 の.TXT"
        clean.write_bytes(TEXT.encode())
        saved.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
        first, second = (load_task(TaskSettings(data=str(path)), 256) for path in (clean, saved))
        assert first.fingerprint == second.fingerprint

    @pytest.mark.parametrize(
        ("content", "vocabulary", "message"),
        [
            (TEXT.encode("shift-jis"), 256, "not UTF-8"),
            (TEXT.encode("utf-16"), 256, "not UTF-8"),
            (b"", 256, "no text"),
            (b"a short text", 256, "too"),
            (TEXT.encode(), 255, "vocab_size of at least 256"),
        ],
        ids=["shift-jis", "utf-16", "empty", "short", "vocabulary"],
    )
    def test_a_bad_text_is_named(self, tmp_path, content, vocabulary, message):
        (tmp_path / "notes.txt").write_bytes(content)
        with pytest.raises(bl.InputError, match=f"notes.txt.*{message}"):
            load_task(TaskSettings(data=str(tmp_path / "notes.txt")), vocabulary)


def test_a_stray_byte_spoils_only_its_own_character():
    assert byte_tokenizer().decode(list("to 日本".encode()[:-1])) == "to 日\ufffd"


def test_a_batch_that_cannot_fit_is_refused():
    with pytest.raises(bl.BackendError, match="smaller batch size"):
        bl.train(mixture(), "mqar", batch_size=2**26, length=80)


def test_a_fresh_model_starts_at_chance_and_learns_to_copy():
    spec = stack(AttentionSpec(num_heads=2), 2, vocab_size=8, learned_positions=8)
    result = bl.train(spec, "selective-copy", steps=100, batch_size=128, length=6, pairs=1, learning_rate=1e-2)
    assert result.before.loss == pytest.approx(math.log(8), abs=0.1)
    assert result.after.accuracy > 0.99


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        ("ext", ("layers.3.ffn",)),
        (["mamba", 1], ("layers.0.mixer", "layers.2.mixer", "layers.1.")),
        (["2-3", "head"], ("layers.2.", "layers.3.", "head.")),
    ],
)
def test_only_the_named_parts_change(only, expected):
    model, before = bl.build(mixture()), bl.build(mixture()).state_dict()
    bl.train(model, "mqar", only=only, **SHORT | {"steps": 1})
    changed = {name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])}
    assert changed == {name for name in before if name.startswith(expected)}
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert not model.training


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "9"}, "has no '9'.*ssm.*layers 0-3"),
        ({"steps": 0}, "steps"),
        ({"stepz": 1}, "stepz"),
        ({"length": 81}, "80 positions"),
        ({"only": "changed"}, "no teacher"),
        ({"matching": 0.5}, "needs a teacher"),
        ({"minutes": 0}, "minutes"),
        ({"micro_batch_size": 0}, "micro_batch_size"),
        ({"tensorboard": True}, "output folder"),
        ({"eval_data": "more.txt"}, "no eval_data"),
        ({"loss": lambda model, batch: 1.0}, "one number"),
        ({"pairs": 5}, "length of at least 16"),
        ({"data": "mqarr"}, "neither a text file nor a built-in task"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(bl.InputError, match=message):
        bl.train(mixture(), **SHORT | {"data": "mqar"} | options)


def test_gradients_left_on_a_model_are_no_part_of_its_training():
    clean, used = bl.build(mixture()), bl.build(mixture())
    used([[1, 2, 3]], labels=[[1, 2, 3]]).loss.backward()
    assert same_weights(*(bl.train(model, "mqar", **SHORT | {"steps": 1}).model for model in (clean, used)))


def test_a_step_that_diverges_changes_no_weight():
    model = bl.build(mixture())
    trainer = Trainer(model, load_task(TaskSettings(length=9, pairs=2), 29), TrainingSettings())
    model.head.out.weight.register_hook(lambda gradient: gradient * math.inf)
    with pytest.raises(Diverged, match="step 1"):
        trainer.advance()
    assert same_weights(model, bl.build(mixture()))


class TestFolders:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def _quick(cls):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("blockloom.training.metrics.draw_metrics", lambda rows, path: None)
            patch.setattr("blockloom.training.tasks._HELD_OUT_ANSWERS", 64)
            yield

    @pytest.fixture(scope="class")
    @classmethod
    def whole(cls):
        return bl.train(mixture(NOISY), "mqar", **SHORT)

    @pytest.fixture
    def stopped(self, tmp_path):
        with pytest.raises(KeyboardInterrupt):
            bl.train(mixture(NOISY), "mqar", tmp_path, progress=stop_at("step 2/6: held"), **SHORT)
        return tmp_path

    def test_a_stopped_run_resumes_bit_for_bit_and_then_stays_finished(self, whole, stopped):
        said, random = [], torch.get_rng_state()
        for _ in range(2):
            result = bl.train(mixture(NOISY), "mqar", stopped, progress=said.append, **SHORT)
            assert result.history == whole.history
            assert same_weights(result.model, whole.model)
        assert said[0] == "Resuming after step 2"
        assert said[-1].endswith("finished")
        assert same_weights(bl.load(stopped), whole.model)
        assert {path.stem for path in stopped.glob("[!.]*")} == {"blockloom", "model", "training", "metrics"}
        assert torch.equal(torch.get_rng_state(), random)

    def test_a_built_model_gets_the_weights_of_its_finished_run(self, whole, tmp_path):
        for model in (bl.build(mixture(NOISY)) for _ in range(2)):
            bl.train(model, "mqar", tmp_path, **SHORT)
            assert same_weights(model, whole.model)

    @pytest.mark.slow
    def test_a_process_killed_while_it_saves_resumes_bit_for_bit(self, whole, tmp_path):
        script = f"""
import os, torch, blockloom as bl
from blockloom.training.folder import RunFolder
torch.set_num_threads({torch.get_num_threads()})
save_state = RunFolder._save_state
def save_and_die(folder, trainer):
    save_state(folder, trainer)
    if trainer.step == 4:
        os.kill(os.getpid(), 9)
RunFolder._save_state = save_and_die
bl.train({mixture(NOISY).to_dict()}, "mqar", {str(tmp_path)!r}, **{SHORT})"""
        assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
        next((tmp_path / "training-state" / "4").iterdir()).write_bytes(b"half")
        assert same_weights(bl.train(mixture(NOISY), "mqar", tmp_path, **SHORT).model, whole.model)

    @pytest.mark.parametrize("replaced", [False, True])
    def test_a_kill_beside_the_checkpoints_save_loses_nothing(self, whole, stopped, monkeypatch, replaced):
        def save_and_die(model, path):
            if replaced:
                bl.save(model, path)
            raise SystemExit

        with monkeypatch.context() as patch:
            patch.setattr("blockloom.training.folder.save", save_and_die)
            with pytest.raises(SystemExit):
                bl.train(mixture(NOISY), "mqar", stopped, **SHORT)
        said = []
        result = bl.train(mixture(NOISY), "mqar", stopped, progress=said.append, **SHORT)
        assert said[0] == f"Resuming after step {4 if replaced else 2}"
        assert same_weights(result.model, whole.model)

    def test_a_run_whose_weights_were_replaced_is_never_called_finished(self, tmp_path):
        bl.train(mixture(), "mqar", tmp_path / "run", **SHORT | {"steps": 1})
        bl.save(bl.build(mixture()), tmp_path / "fresh")
        shutil.copy(tmp_path / "fresh" / "model.safetensors", tmp_path / "run")
        with pytest.raises(bl.CheckpointError, match="weights were replaced"):
            bl.train(mixture(), "mqar", tmp_path / "run", **SHORT | {"steps": 1})
        (tmp_path / "run" / "model.safetensors").unlink()
        with pytest.raises(bl.CheckpointError, match="model is lost"):
            bl.train(mixture(), "mqar", tmp_path / "run", **SHORT | {"steps": 1})

    def test_a_users_files_among_the_states_are_kept(self, stopped):
        mine = [stopped / "training-state" / name / "notes.txt" for name in ("2", "2-backup")]
        for path in mine:
            path.parent.mkdir(exist_ok=True)
            path.write_text("mine")
        bl.train(mixture(NOISY), "mqar", stopped, **SHORT)
        assert sorted(path for path in (stopped / "training-state").rglob("*") if path.is_file()) == sorted(mine)

    def test_another_run_is_not_mixed_in(self, stopped):
        before = {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()}
        for source, options, differs in (
            (mixture(NOISY), {"seed": 8}, r"seed \(0, not 8\)"),
            (mixture(NOISY), {"pairs": 1}, "data"),
            (mixture(), {}, "spec"),
            (bl.build(mixture(NOISY), seed=1), {}, "starting weights"),
        ):
            with pytest.raises(bl.InputError, match=f"differs in its {differs}"):
                bl.train(source, "mqar", stopped, **SHORT | options)
        assert before == {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()}

    @pytest.mark.parametrize(
        "damage", [lambda file: file.write_bytes(b"half"), lambda file: shutil.rmtree(file.parent)]
    )
    def test_a_damaged_state_is_named(self, stopped, damage):
        damage(next((stopped / "training-state" / "2").iterdir()))
        with pytest.raises(bl.CheckpointError, match="cannot load the training state"):
            bl.train(mixture(NOISY), "mqar", stopped, **SHORT)

    def test_a_run_that_saved_nothing_gives_way(self, tmp_path):
        with pytest.raises(Diverged):
            bl.train(mixture(), "mqar", tmp_path, **SHORT | {"learning_rate": 1e30})
        assert bl.train(mixture(), "mqar", tmp_path, **SHORT).after.step == 6

    def test_weights_that_diverged_are_not_saved(self, tmp_path):
        with pytest.raises(Diverged, match="held-out loss"):
            bl.train(mixture(), "mqar", tmp_path, **SHORT | {"steps": 1, "learning_rate": 1e30})
        assert {path.name for path in tmp_path.glob("[!.]*")} == {"training.json", "metrics.jsonl"}

    def test_a_full_disk_leaves_the_last_state_and_no_other(self, stopped):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)

        def fill(message):
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))

        try:
            with pytest.raises(bl.CheckpointError, match="cannot save the training state"):
                bl.train(mixture(NOISY), "mqar", stopped, progress=fill, **SHORT)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert [path.name for path in (stopped / "training-state").iterdir()] == ["2"]

    @pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model", "model.safetensors"])
    def test_a_users_own_file_is_refused_before_training(self, tmp_path, name):
        (tmp_path / name).write_text("mine")
        with pytest.raises(bl.InputError, match=f"already holds {name}"):
            bl.train(mixture(), "mqar", tmp_path, **SHORT)

    @pytest.mark.parametrize("name", ["metrics.jsonl", "metrics.png", "training.json"])
    def test_a_users_file_with_one_of_our_names_is_kept(self, tmp_path, name):
        (tmp_path / name).write_text('{"step": 1, "loss": 2}')
        with pytest.raises(bl.CheckpointError, match=name):
            bl.train(mixture(), "mqar", tmp_path, **SHORT)
        assert (tmp_path / name).read_text() == '{"step": 1, "loss": 2}'

    def test_a_folder_takes_one_run_at_a_time(self, tmp_path):
        run = partial(bl.train, mixture(), "mqar", tmp_path, **SHORT)
        with pytest.raises(bl.InputError, match="another process is training"):
            run(progress=lambda _: run())

    def test_a_checkpoint_is_never_overwritten(self, tmp_path):
        bl.save(bl.build(mixture()), tmp_path)
        with pytest.raises(bl.InputError, match="choose another folder"):
            bl.train(tmp_path, "mqar", tmp_path, **SHORT)


def test_the_command_trains_on_bytes_and_the_result_reads_text(tmp_path, capsys):
    (tmp_path / "text.txt").write_text(TEXT)
    (tmp_path / "spec.json").write_text(json.dumps(mixture().to_dict()))
    paths = [str(tmp_path / name) for name in ("spec.json", "text.txt", "out")]
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "train",
                *paths[:2],
                "-o",
                paths[2],
                *["--steps", "10", "--length", "16", "--set", "vocab_size=256", "--json"],
            ]
        )
    out, err = capsys.readouterr()
    history = json.loads(out)["history"]
    assert history[-1]["loss"] < history[0]["loss"]
    assert "step 10/10: held-out loss" in err
    tokenizer = bl.load_tokenizer(paths[2])
    assert tokenizer(TEXT)["input_ids"] == list(TEXT.encode())
    assert tokenizer.decode(list(TEXT.encode())) == TEXT
    again = bl.train(paths[2], paths[1], steps=1, length=16)  # a checkpoint, through its own tokenizer
    assert again.before.loss == pytest.approx(history[-1]["loss"])


@pytest.mark.slow
def test_two_ranks_train_as_one_process_does_and_either_resumes_the_other(tmp_path):
    spec = mixture({"blocks.moe.balance_loss_weight": 1.0, "head.tied": True})
    settings = SHORT | {"batch_size": 682}  # the last held-out batch has an odd number of rows
    whole = bl.train(spec, "mqar", **settings)
    with pytest.raises(KeyboardInterrupt):
        bl.train(spec, "mqar", tmp_path / "begun by one", progress=stop_at("step 2/6: held"), **settings)
    student = bl.build(spec, dtype="bfloat16")
    torch.nn.init.zeros_(student.layers[1].ffn.block.down.weight)
    bl.save(student, tmp_path / "student")
    bl.save(bl.build(spec, dtype="bfloat16"), tmp_path / "teacher")
    script = Path(__file__).parents[1] / "support" / "training_ranks.py"
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*launch, script, json.dumps([spec.to_dict(), settings]), tmp_path], check=True, timeout=300)
    assert len(list((tmp_path / "begun by two" / "training-state" / "2").iterdir())) == 2
    bl.train(bl.build(spec), "mqar", tmp_path / "begun by two", **settings)
    start = bl.build(spec).state_dict()
    for name in ("begun by one", "begun by two"):
        history = json.loads((tmp_path / name / "training.json").read_text())["history"]
        expected = {at.step: at.loss for at in whole.history}
        assert history[-1]["step"] == 6
        assert [at["loss"] for at in history] == pytest.approx([expected[at["step"]] for at in history], rel=1e-5)
        for key, tensor in bl.load(tmp_path / name).state_dict().items():
            expected = whole.model.state_dict()[key]
            assert (tensor - expected).norm() <= 1e-3 * (expected - start[key]).norm(), key

    teaching = settings | {"teacher": tmp_path / "teacher", "only": "changed", "steps": 4, "eval_every": 4}
    alone = bl.train(tmp_path / "student", "mqar", **teaching)
    history = json.loads((tmp_path / "taught" / "training.json").read_text())["history"]
    assert [at["kl"] for at in history] == pytest.approx([at.kl for at in alone.history], rel=0.02)
    assert bl.load(tmp_path / "taught").dtype == torch.bfloat16

    alone = bl.train(spec, "mqar", precision="bfloat16", **settings | {"batch_size": 32, "eval_every": 99})
    history = json.loads((tmp_path / "in bfloat16" / "training.json").read_text())["history"]
    assert [at["loss"] for at in history] == pytest.approx([at.loss for at in alone.history], rel=1e-3)


def test_the_command_takes_commas_in_only_and_passes_on_the_revision(monkeypatch, tmp_path):
    from blockloom import training
    from blockloom.cli.train import train

    given = {}

    def stop(*arguments, **options):
        given.update(options)
        raise bl.InputError("stopped")

    monkeypatch.setattr(training, "train", stop)
    with pytest.raises(bl.InputError, match="stopped"):
        train("jamba-7m", ["mqar"], tmp_path, only=["0,1", "head"], revision="main")
    assert (given["only"], given["revision"]) == (["0", "1", "head"], "main")
