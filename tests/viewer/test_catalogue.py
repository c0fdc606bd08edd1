"""What the page is given, with no browser."""

import http.client
import json
import re
import shutil

from support.browsers import served
from terminalbench.viewer import html
from terminalbench.viewer.catalogue import Catalogue


def test_a_run_that_is_removed_or_made_again_is_followed(run_dir, tmp_path):
    def listed():
        return [(run["id"], run["finished"]) for run in catalogue.overviews()]

    copy = shutil.copytree(run_dir, tmp_path / "x")
    catalogue = Catalogue([tmp_path])
    assert listed() == [("x", 6)]
    shutil.rmtree(copy)
    copy.mkdir()
    shutil.copyfile(run_dir / "run.json", copy / "run.json")
    assert listed() == [("x", 0)]
    shutil.rmtree(copy)
    assert listed() == []


def test_a_page_that_is_full_loses_the_passes_first(run_dir, monkeypatch, caplog):
    def packed():
        page = html.standalone(Catalogue([run_dir]))
        return json.loads(re.search(r'"application/json">(.*?)</script>', page)[1])

    whole = packed()
    trials = [key.split("\0")[2:] for key in whole if key.startswith("trial")]
    assert trials[:3] == [["=1+1", "1"], ["=1+1", "2"], ["edit", "2"]] and len(trials) == 6
    monkeypatch.setattr(html, "MAX_EMBEDDED", sum(map(len, [*whole.values()][:-3])) - 1)
    assert list(packed()) == list(whole)[:-3]
    assert "3 trials are only in its grids" in caplog.text


def test_a_link_follows_a_run_that_is_moved_and_no_later_run_of_its_name(run_dir, tmp_path):
    [key] = Catalogue([shutil.copytree(run_dir, tmp_path / "a/x")]).runs
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert [*Catalogue([moved]).runs] == [key]
    plan = json.loads((moved / "x/run.json").read_text())
    (moved / "x/run.json").write_text(json.dumps(plan | {"created": "2030-01-01T00:00:00+00:00"}))
    assert Catalogue([moved]).document("grid", key) is None


def test_the_server_gives_only_results_and_only_under_its_own_name(run_dir):
    def ask(path, host="localhost"):
        connection = http.client.HTTPConnection(address.split("/")[2])
        connection.request("GET", f"/{address.split('/')[3]}{path}", headers={"Host": host})
        reply = connection.getresponse()
        return reply.status, reply.read().decode()

    with served(run_dir) as address:
        key = json.loads(ask("/document?of=runs")[1])[0]["key"]
        assert ask("/run.json")[0] == ask("/../../etc/passwd")[0] == 404
        for task, attempt in (("../..", "1"), ("edit", "1/../attempt-2"), ("edit", "9")):
            assert ask(f"/document?of=trial&of={key}&of={task}&of={attempt}") == (200, "null")
        assert ask("/document?of=runs", host="elsewhere.example")[0] == 403
