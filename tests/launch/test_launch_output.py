"""Logs, bars and libraries in a rank, for a caller that is no notebook."""

import logging
import sys

import pytest
import torch.distributed as dist

from everyrank import Session, launch


def test_logging_follows_the_callers_levels_and_handlers(caplog, tmp_path):
    def speak():
        logging.debug("too fine")
        logging.info("rank %d is here", dist.get_rank())
        logging.getLogger("quiet").warning("not wanted")
        try:
            raise KeyError("why")
        except KeyError:
            logging.getLogger("filed.part").exception("went wrong")

    filed, handler = logging.getLogger("filed"), logging.FileHandler(tmp_path / "log")
    handler.setFormatter(logging.Formatter("%(rank)s %(name)s %(message)s"))
    filed.addHandler(handler)
    try:
        with caplog.at_level(logging.ERROR, "quiet"), caplog.at_level(logging.INFO):
            launch(speak)
    finally:
        filed.removeHandler(handler)
        handler.close()
    assert sorted(caplog.messages) == ["rank 0 is here", "rank 1 is here", *["went wrong"] * 2]
    text = (tmp_path / "log").read_text()
    assert "1 filed.part went wrong\nTraceback" in text and text.count("KeyError: 'why'") == 2


def test_a_rank_can_still_configure_logging_for_itself(caplog, capsys):
    def speak():
        logging.basicConfig(stream=sys.stdout, format="own %(message)s", level=logging.DEBUG)
        logging.debug("line")

    launch(speak)
    assert capsys.readouterr().out == "own line\n" * 2 and caplog.messages == []


def test_a_session_follows_a_later_change_of_level(caplog):
    with Session(1) as ranks:
        ranks.run("import logging; logging.info('first')")
        with caplog.at_level(logging.INFO):
            ranks.run("logging.info('second')")
    assert caplog.messages == ["second"]


def test_in_a_log_a_bar_is_one_line(capsys, tmp_path):
    def count():
        from tqdm import tqdm

        for _ in tqdm(range(50), "own", mininterval=0):
            for _ in tqdm(range(2), "inner", leave=False):
                pass
        with open(tmp_path / str(dist.get_rank()), "w") as file:
            list(tqdm(range(3), file=file))

    launch(count)
    lines = sorted(capsys.readouterr().err.splitlines())
    assert [line[:17] for line in lines] == ["Rank 0: own: 100%", "Rank 1: own: 100%"]
    assert "3/3" in (tmp_path / "1").read_text()


@pytest.mark.parametrize("text", ['\x1e["log", {}]', "\x1ejob-x:1", "a\x1e"])
def test_a_readers_text_is_never_taken_for_a_message(capsys, text):
    launch(lambda: print(text, end=""), world_size=1)
    assert capsys.readouterr().out == text


def test_accelerate_without_cpu_gets_a_note(capsys):
    def create(**options):
        from accelerate import PartialState

        return PartialState(**options).num_processes

    with Session(2) as ranks:
        assert ranks.run(create) == [1, 1]
        assert capsys.readouterr().err.count("Accelerator(cpu=True)") == 1
        ranks.run("from accelerate import PartialState; PartialState._reset_state()")
        assert ranks.run(lambda: create(cpu=True)) == [2, 2]
        assert "cpu=True" not in capsys.readouterr().err
