"""The limit on BLAS's threads reaches libraries that keep one for each thread."""

import pytest
from checks import run_script


@pytest.mark.slow
def test_each_thread_holds_openmp_to_one_thread_and_gets_its_own_limit_back(tmp_path):
    script = """
        import threading
        import sklearn.cluster, threadpoolctl  # scikit-learn brings an OpenMP.
        from safeexec.quimb._blas import one_blas_thread

        def limits():
            found = threadpoolctl.threadpool_info()
            return {each["num_threads"] for each in found if each["user_api"] == "openmp"}

        def second():
            with one_blas_thread():
                print(*limits())
                entered.set()
                left.wait()
            print(*limits())

        entered, left, thread = threading.Event(), threading.Event(), threading.Thread(target=second)
        with one_blas_thread():
            print(*limits())
            thread.start()
            entered.wait()
        print(*limits())
        left.set()
    """
    assert run_script(script, tmp_path, env={"OMP_NUM_THREADS": "3"}).split() == ["1", "1", "3", "3"]
