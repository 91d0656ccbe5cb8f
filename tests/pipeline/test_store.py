import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from pytest_onnxcompat.cache.shared import ExportStore


def test_threads_make_each_answer_once_and_different_ones_together():
    made, both_are_being_made, all_are_asking = [], threading.Barrier(2), threading.Barrier(8)

    def ask(key):
        def make(folder):
            made.append(key)
            both_are_being_made.wait(30)
            return folder

        all_are_asking.wait(30)
        return store.obtain("test", key, make)

    with closing(ExportStore()) as store, ThreadPoolExecutor(8) as threads:
        folders = set(threads.map(ask, "abababab"))
    assert sorted(made) == ["a", "b"]
    assert (len(folders), len({folder.parent for folder in folders})) == (2, 1)
    assert not any(folder.exists() for folder in folders)
