"""`label` behind its page: the ways to lose a label, the requests that are refused, and what it shows and saves."""

import contextlib
import http.client
import io
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tifffile
from PIL import Image
from served import KINDS, Served, kind_of, make_kinds, read_labels, read_rows, wait_for

import diptych
from conftest import refused


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    return make_kinds(tmp_path_factory.mktemp("pool"))


@pytest.fixture(scope="module")
def idle(pool, tmp_path_factory):
    """A server whose list must never come to exist."""
    with Served(pool, tmp_path_factory.mktemp("idle") / "list.csv", "--proxy_host", "hub.example.org") as served:
        yield served
        assert not served.out.exists()


A_LABEL = {"images": [{"id": 0, "label": ""}], "label": "cat"}


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example.org"},
        {"Host": "localhost.example.org:80"},
        {"Host": "example.org@localhost"},
        {"Origin": "https://example.org"},
        {"Origin": "https://example.org", "Sec_Fetch_Site": "same-origin"},
        {"Origin": "http://localhost:1", "Sec_Fetch_Site": "same-site"},
        {"Origin": "null"},
    ],
    ids=str,
)
def test_other_hosts_and_origins_are_refused_even_with_the_token(idle, headers):
    asked = [("", None), ("state", None), ("image/0/small", None), ("label", A_LABEL)]
    assert [idle.request(path, body, **headers).status for path, body in asked] == [403] * 4


def test_nothing_is_served_without_the_token(idle):
    for start in ("/", f"/{idle.token[:-1]}/", f"/{idle.token}x/", "/%C3%A9/"):
        for path, body in [("", None), ("page.js", None), ("state", None), ("image/0/small", None), ("label", A_LABEL)]:
            response = idle.request(start + path, body)
            assert response.status == 403 and idle.token.encode() not in response.content


def test_it_listens_on_this_machine_alone_and_answers_through_tunnels_and_proxies(idle):
    listening = [c.laddr for c in psutil.Process(idle.process.pid).net_connections() if c.status == "LISTEN"]
    assert [address.ip for address in listening if address.port == idle.port] == ["127.0.0.1"]
    for headers in [
        {"Host": "localhost:9000", "Origin": "http://localhost:9000"},
        {"Host": "[::1]:9000", "Origin": "http://[::1]:9000"},
        {"Host": "hub.example.org", "Origin": "https://hub.example.org"},
        {"Origin": "https://hub.example.org", "Sec_Fetch_Site": "same-origin"},
    ]:
        assert idle.request(f"/user/me/proxy/{idle.token}/review", {"count": 1}, **headers).status == 200
    assert idle.request(f"/{idle.token}").getheader("Location") == f"{idle.token}/"
    assert "default-src 'none'; script-src 'self';" in idle.request("").getheader("Content-Security-Policy")


def test_large_and_malformed_requests_are_refused(idle):
    large = b'{"label": "' + b"a" * 70_000 + b'"}'
    assert idle.request("label", large).status == 413 and b"64 KiB" in idle.request("label", large).content
    assert idle.request("label", iter([large])).status == 413  # in chunks, with no stated length
    assert idle.request("label", b"", Content_Length=str(10**12)).status == 413
    assert idle.request("state", Cookie="a" * 66_000).status in (400, 413)
    assert idle.request("label", A_LABEL, Content_Type="text/plain").status == 415
    images = [[], [0], [{"id": -1, "label": ""}], [{"id": 120, "label": ""}], [{"id": True, "label": ""}]]
    for body in [b"", b"[]", b"\xff", b"[" * 50_000, {}, *(A_LABEL | {"images": own} for own in images)]:
        assert idle.request("label", body).status == 400, body
    for path in (
        "image/120/small",
        "image/-1/small",
        "image/0/../../x",
        "image/red_0.png/small",
        "../server.py",
        "label",
    ):
        assert idle.request(path).status in (400, 404), path
    for name in ("", "NA", "?", "a|b", "a" * 101, "\ud800"):
        assert idle.label([0], name, status=409)["error"]
    assert "Raw pixels" in idle.ask("save", 409)["error"]


def test_bad_starts_say_why_and_touch_nothing(idle, pool, tmp_path):
    label = ("label", "--data_path", pool, "--init_weight", "pixels", "--out")
    assert "another --port" in refused(*label, tmp_path / "list.csv", "--port", idle.port)
    assert "must end in .csv" in refused(*label, tmp_path / "list.txt")
    (tmp_path / "tags.csv").write_text(f"path,label\n{pool}/red_0.png,a|b\n{pool}/red_1.png,a\n")
    assert "one class an image" in refused(*label, tmp_path / "tags.csv")
    (tmp_path / "mine.csv").write_text("a user's own work\n")
    assert "no list" in refused(*label, tmp_path / "mine.csv", "--overwrite")
    assert (tmp_path / "mine.csv").read_text() == "a user's own work\n"


def test_a_kill_loses_no_confirmed_label(pool, tmp_path):
    out, confirmed = tmp_path / "list.csv", []
    for delay in (0.0, 0.003, 0.007):
        with Served(pool, out) as served, contextlib.suppress(OSError, http.client.HTTPException):
            start = served.state()["labelled"]
            assert start >= len(confirmed)
            for row in range(start, 120):
                served.label([row], f"class {row}")
                confirmed.append(f"class {row}")
                if row == start + 3:
                    threading.Timer(delay, served.process.kill).start()
        assert set(confirmed) <= set(read_labels(out).values()) and 4 <= len(confirmed) < 120


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_FSIZE"), reason="needs limits that can be set from outside")
@pytest.mark.parametrize("failing", ["list_journal.jsonl", "list.csv"])
def test_a_full_disk_confirms_nothing_and_harms_nothing(pool, tmp_path, failing):
    out = tmp_path / "list.csv"
    out.write_text(f"path,label,note\n{pool}/red_0.png,red,{'a long note ' * 100}\n")
    with Served(pool, out) as served:
        served.label([0, 1], "blue")
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        process = psutil.Process(served.process.pid)
        process.rlimit(psutil.RLIMIT_FSIZE, (len(before[tmp_path / failing]) + 10, psutil.RLIM_INFINITY))
        assert failing in served.label([2, 3], "owl", status=409)["error"]
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before and served.state()["labelled"] == 3
        process.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
        assert served.label([4], "blue")["state"]["labelled"] == 4
    assert sorted(read_labels(out).values()) == ["blue", "blue", "blue", "red"]


def test_two_servers_and_select_share_one_list(pool, tmp_path):
    out = tmp_path / "list.csv"
    with Served(pool, out) as one, Served(pool, out) as other, ThreadPoolExecutor(2) as threads:

        def label_all(served, rows, label):
            return [served.label([row], label)["conflicts"] for row in rows]

        work = [threads.submit(label_all, one, range(30), "a"), threads.submit(label_all, other, range(30, 60), "b")]
        added = diptych.select(data_path=pool, init_weight="pixels", labels=out, out=out, count=10).paths
        assert [job.result() for job in work] == [[[]] * 30] * 2
        labels = read_labels(out)
        assert len(labels) == len(read_rows(out)) and set(added) <= labels.keys()
        assert sorted(filter(None, labels.values())) == ["a"] * 30 + ["b"] * 30

        first = one.label([100, 101], "a")["action"]
        assert other.label([101, 102], "b")["conflicts"] == [101]
        other.label([100], "b", seen="a")
        assert one.ask("undo", action=first)["kept"] == 1
        assert [known["count"] for known in one.state()["classes"] if known["name"] == "b"] == [32]


def test_an_unreadable_list_is_left_alone_until_it_is_mended(pool, tmp_path):
    with Served(pool, tmp_path / "list.csv") as served:
        served.label([0], "blue")
        whole = served.out.read_bytes()
        served.out.write_bytes(broken := whole + b"red_0.png,r\xe9d\r\n")
        assert "UTF-8" in wait_for(lambda: served.state()["problem"]) and served.label([1], "blue", status=409)
        assert served.out.read_bytes() == broken
        served.out.write_bytes(whole)
        assert served.label([1], "blue")["state"]["problem"] == ""


def test_only_spot_checks_count_as_random_and_the_saved_model_is_linears(pool, teacher, tmp_path):
    out, theirs = tmp_path / "list.csv", tmp_path / "list_classifier.pth"
    theirs.write_text("trained earlier")
    with Served(pool, out, weights=teacher) as served:
        batches = [served.label_next() for _ in range(12)]
        checks = [batch for batch in batches if batch["kind"] == "random"]
        assert len(checks) >= 2 and not any(batch["suggestion"] for batch in checks)
        drawn = {tile["name"] for batch in checks for tile in batch["tiles"]}
        assert {os.path.basename(row["path"]) for row in read_rows(out) if row["chosen"] == "random"} == drawn
        before = out.read_bytes()
        assert served.ask("next", count=8)["tiles"] and out.read_bytes() == before
        shown = served.learned()["scores"]
        assert served.ask("save")["path"] == served.ask("save")["path"] == str(tmp_path / "list_classifier-2.pth")
        os.kill(served.process.pid, signal.SIGINT)
        assert served.launch.wait().code == 0 and theirs.read_text() == "trained earlier"

    scores = diptych.linear(data_path=pool, labels=out, init_weight=teacher, out=tmp_path / "linear.pth")
    assert shown["images"] == scores.images == len(drawn)
    ours, linears = (
        diptych.predict(data_path=pool, init_weight=path) for path in (tmp_path / "list_classifier-2.pth", scores.path)
    )
    assert ours.labels == linears.labels == [kind_of(name) for name in ours.paths]


def test_selects_rows_come_first_and_labelling_comes_to_an_end(pool, tmp_path):
    out = tmp_path / "list.csv"
    diptych.select(data_path=pool, init_weight="pixels", count=10, out=out)
    waiting = {os.path.basename(row["path"]): row["chosen"] for row in read_rows(out)}
    with Served(pool, out) as served:
        first, second = served.label_next(60), served.label_next(60)
        assert {tile["name"] for tile in first["tiles"]} == {name for name in waiting if waiting[name] == "random"}
        assert waiting[second["tiles"][0]["name"]] == "model"
        assert any(not served.label_next(60)["tiles"] for _ in range(30))
        served.ask("finish")
        assert served.launch.wait().code == 0
    assert read_labels(out) == {path.name: kind_of(path) for path in pool.iterdir()}
    assert [row["chosen"] for row in read_rows(out)[:10]] == list(waiting.values())


def make_archive(folder):
    return shutil.make_archive(folder / "data", "zip", make_kinds(folder / "data", 4))


def make_packed(folder):
    return diptych.pack(data_path=make_kinds(folder / "data", 4), out=folder / "packed", dataloader_workers=0).path


def make_bands(folder):
    """12 bits in a file for each of four bands."""
    (folder / "data").mkdir()
    for path in make_kinds(folder / "rgb", 4).iterdir():
        pixels = np.asarray(Image.open(path)).astype(np.uint16) * 16
        for band in range(4):
            tifffile.imwrite(folder / f"data/{path.stem}_B0{band + 1}.tif", pixels[..., band % 3])
    return folder / "data"


def make_odd_names(folder):
    """No list can hold these names."""
    for number, path in enumerate(sorted(make_kinds(folder / "data", 4).iterdir())):
        path.rename(path.with_stem(path.stem + ["\n", "\\", os.fsdecode(b"\xe9")][number % 3]))
    return folder / "data"


@pytest.mark.parametrize("make", [make_archive, make_packed, make_bands, make_odd_names])
def test_images_without_a_file_to_name_are_shown_labelled_and_known_again(make, tmp_path):
    data, out = make(tmp_path), tmp_path / "list.csv"
    with Served(data, out) as served:
        tiles = served.ask("next", count=12)["tiles"]
        for tile in tiles:
            for size in ("small", "large", "input"):
                picture = np.asarray(Image.open(io.BytesIO(served.request(f"image/{tile['id']}/{size}").content)))
                assert picture.mean((0, 1)).argmax() == list(KINDS).index(kind_of(tile["name"]))
            served.label([tile["id"]], kind_of(tile["name"]))
    with Served(data, out) as served:
        assert served.state()["images"] == 12 and served.state()["left"] == 12 - len(tiles)
        assert {kind_of(tile["name"]) for tile in served.ask("browse", label="red", start=0, count=9)["tiles"]} == {
            "red"
        }
    found = diptych.embed(data_path=out, init_weight="pixels")
    assert found.classes == sorted(KINDS) and len(found.paths) == len(tiles)
