"""A task's log records and warnings reach the driver by the time that its future is done."""

import logging
import threading
import warnings

import pytest
from checks import run_script

pytestmark = pytest.mark.slow_on("spawn")


def test_records_arrive_at_the_drivers_levels(remote, caplog):
    def task():
        logger = logging.getLogger("model.solver")
        logger.debug("hidden")
        logger.info("step %d", 3, extra={"energy": [1.5], "lock": threading.Lock()})
        try:
            {}["key"]
        except KeyError:
            logger.exception("failed")
        thread = threading.Thread(target=logging.warning, args=("from a thread",))
        thread.start(), thread.join()
        raise ValueError

    with caplog.at_level(logging.INFO, "model"):
        assert isinstance(remote.submit(task).exception(), ValueError)
    assert caplog.messages == ["step 3", "failed", "from a thread"]
    assert (caplog.records[0].energy, caplog.records[0].funcName) == ([1.5], "task")
    assert "KeyError" in caplog.text
    caplog.clear()
    remote.submit(task).exception()
    assert caplog.messages == ["failed", "from a thread"]


def test_a_warning_keeps_its_class_and_place_and_is_shown_as_often_as_locally(remote):
    class Unconverged(UserWarning):
        pass

    def task(_):
        warnings.warn(Unconverged("slow"), stacklevel=1)

    for action in ("always", "default", "ignore"):
        shown = []
        for mapper in (remote.map, map):
            with warnings.catch_warnings(record=True, action=action) as caught:
                list(mapper(task, range(4)))
            shown.append([(each.category, str(each.message), each.filename, each.lineno) for each in caught])
        assert shown[0] == shown[1]


def test_a_flood_of_records_is_cut_short(pool, caplog):
    pool.submit(lambda: [logging.warning("again") for _ in range(10_050)]).result()
    assert len(caplog.records) == 10_001
    assert "left out" in caplog.messages[-1]


def test_a_worker_with_the_scripts_own_handlers_writes_each_record_once(tmp_path):
    script = """
        import logging, engines

        logging.basicConfig(filename="log", level=logging.INFO, format="%(message)s")

        if __name__ == "__main__":
            for backend in ("spawn", "fork", "pool"):
                with engines.opened(backend, 1) as ex:
                    ex.submit(logging.info, backend).result()
    """
    run_script(script, tmp_path)
    assert (tmp_path / "log").read_text().split() == ["spawn", "fork", "pool"]


def test_logging_that_only_the_worker_has_set_up_goes_on(tmp_path):
    script = """
        import logging, sys, engines

        def task():
            logging.basicConfig(filename="own", level=logging.DEBUG, format="%(message)s")
            logging.debug("detail")
            logging.warning("trouble")

        with engines.opened("pool", 1) as ex:
            ex.submit(task).result()
            logging.basicConfig(stream=sys.stdout, format="%(message)s")
            ex.submit(task).result()
    """
    assert run_script(script, tmp_path).split() == ["trouble"]
    assert (tmp_path / "own").read_text().split() == ["detail", "trouble"] * 2
