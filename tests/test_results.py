from contextlib import contextmanager

from benchmarks.results import data, tables


def test_the_results_page_shows_what_its_data_files_hold():
    page = (data.DOCS / "results.md").read_text(encoding="utf-8")
    assert tables.filled_in(page) == page


def test_a_row_is_written_under_the_lock_and_keeps_those_that_came_while_it_waited(tmp_path, monkeypatch):
    theirs = "task,contender,seed,score\nlake,SB3,1,3\n"

    @contextmanager
    def contested_lock(path, mode, newline):
        with open(path, mode, newline=newline) as file:
            path.write_text(theirs)
            yield file
            assert path.read_text() == theirs + "lake,SB3,2,4\n"

    monkeypatch.setattr(data, "DATA", tmp_path)
    monkeypatch.setattr(data.portalocker, "Lock", contested_lock)
    data.record("study", "lake", "SB3", 2, score=4)
    assert list(data.read("study").score) == [3, 4]
