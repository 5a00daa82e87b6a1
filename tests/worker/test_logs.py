"""A task's log records and warnings reach the driver as it runs, and before its future is done."""

import logging
import threading
import time
import warnings

import probes
import pytest
from checks import hide_files, run_script, until
from engines import opened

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


def log_and_hold(folder):
    logging.warning("step %d", 1, extra={"long": "x" * 10_000})
    probes.hold(folder, "a")


def log_and_die():
    logging.warning("last words")
    probes.die()


def flood(count):
    for step in range(count):
        logging.warning("step %d", step)
        if step == count // 2:
            logging.error("diverged")


def assert_logs_arrive_early(ex, folder, caplog):
    future = ex.submit(log_and_hold, folder)
    try:
        until(lambda: "step 1" in caplog.messages)
        assert not future.done()
    finally:
        probes.release(folder)
    future.result()
    assert [record.long for record in caplog.records if record.name == "root"] == ["x" * 10_000]


def own_messages(caplog):
    return [record.getMessage() for record in caplog.records if record.name in ("root", "safeexec")]


def test_records_arrive_while_the_task_runs(remote, tmp_path, caplog):
    assert_logs_arrive_early(remote, tmp_path, caplog)


@pytest.mark.parametrize("backend", ["pool", "loky", "dask"])
@pytest.mark.slow_on("dask")
def test_a_task_that_dies_leaves_what_it_logged(backend, caplog):
    with opened(backend, 1) as ex:
        assert (ex if backend == "loky" else ex.options(retries=0)).submit(log_and_die).exception()
        assert own_messages(caplog) == ["last words"]


def test_a_task_that_times_out_leaves_what_it_logged(tmp_path, caplog):
    with opened("pool", 1) as ex:
        stuck = ex.options(timeout=1).submit(lambda: logging.warning("step 1") or probes.spin(tmp_path))
        assert isinstance(stuck.exception(), TimeoutError)
        assert caplog.messages == ["step 1"]


def test_a_flood_waits_for_a_slow_handler_and_loses_nothing(pool, tmp_path):
    texts, handler = [], logging.Handler()
    handler.emit = lambda record: probes.hold(tmp_path, "handler") and texts.append(record.getMessage())
    logger = logging.getLogger("flooding")
    logger.addHandler(handler)
    logger.propagate = False

    def task():
        for step in range(2000):
            logging.getLogger("flooding").warning("%d", step)
        (tmp_path / "finished").touch()

    try:
        future = pool.submit(task)
        until(lambda: probes.holders(tmp_path))
        time.sleep(0.3)
        assert not (tmp_path / "finished").exists()
        handler.emit = lambda record: texts.append(record.getMessage())
    finally:
        probes.release(tmp_path)
    future.result()
    logger.removeHandler(handler)
    assert texts == list(map(str, range(2000)))


@pytest.mark.slow
def test_dask_workers_on_other_hosts_send_records_through_the_scheduler(tmp_path, caplog):
    with opened("dask", 1) as ex:
        hide_files(ex)
        assert_logs_arrive_early(ex, tmp_path, caplog)
        caplog.clear()
        ex.submit(flood, 20_000).result()
        assert len(own_messages(caplog)) == 20_001
        caplog.clear()
        assert ex.options(retries=0).submit(log_and_die).exception()
        assert own_messages(caplog) == ["last words"]


@pytest.mark.slow
def test_without_a_channel_a_flood_keeps_its_ends_and_its_errors(caplog):
    with opened("loky", 1) as ex:
        hide_files(ex)
        ex.submit(flood, 30_000).result()
    texts = own_messages(caplog)
    assert (texts[0], texts[-1], texts.count("diverged")) == ("step 0", "step 29999", 1)
    (note,) = [text for text in texts if "left out" in text]
    assert note.startswith(f"{30_002 - len(texts):,} of")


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

        def start():
            logging.basicConfig(filename="own", level=logging.DEBUG, format="%(message)s")

        def task():
            logging.debug("detail")
            logging.warning("trouble")

        with engines.opened("pool", 1, initializer=start) as ex:
            ex.submit(task).result()
            logging.basicConfig(stream=sys.stdout, format="%(message)s")
            ex.submit(task).result()
    """
    assert run_script(script, tmp_path).split() == ["trouble"]
    assert (tmp_path / "own").read_text().split() == ["detail", "trouble"] * 2


def test_a_level_has_the_name_that_the_driver_gave_it(pool, caplog):
    for name in ("NOTICE", "Level 35"):
        logging.addLevelName(35, name)
        pool.submit(lambda: logging.getLogger("model").log(35, "note")).result()
        assert caplog.records[-1].levelname == name
