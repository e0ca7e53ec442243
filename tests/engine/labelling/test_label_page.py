"""The labelling page, in a real headless browser. DIPTYCH_TEST_BROWSER names one, and then none may be missing."""

import http.client
import http.server
import os
import shutil
import threading
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from served import KINDS, Served, kind_of, make_kinds, read_labels, read_rows, wait_for

from diptych.engine.labelling import pool as pool_module

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    named = os.environ.get("DIPTYCH_TEST_BROWSER")
    program = next(filter(None, map(shutil.which, [named] if named else ["chromium", "google-chrome"])), None)
    assert program or not named, f"{named} is not installed"
    if not program:
        pytest.skip("needs chromium or google-chrome on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    return make_kinds(tmp_path_factory.mktemp("pool"), 100)


@pytest.fixture
def open_tab(browser):
    """No tab may raise an error, break the page's security policy or ask any other server."""
    context, faults = browser.new_context(viewport={"width": 1280, "height": 800}), []

    def open_tab(url, waits=True):
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.goto(url)
        if waits:
            page.wait_for_selector(".tile")
            settle(page)
        return page

    yield open_tab
    context.close()
    assert not faults


def settle(page):
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    settle(page)


def type_class(page, name):
    page.keyboard.press("/")
    page.keyboard.type(name)
    press(page, "Enter")


def shown(page, selector=".tile"):
    return page.locator(selector).evaluate_all("tiles => tiles.map(tile => tile.title)")


def prefill(out, pool, count=6, chosen=""):
    rows = (f"{pool}/{kind}_{number}.png,{kind},{chosen}\n" for kind in KINDS for number in range(count))
    out.write_text("path,label,chosen\n" + "".join(rows))
    return read_labels(out)


def test_from_no_labels_to_a_saved_model_by_keyboard_alone(open_tab, pool, teacher, tmp_path):
    with Served(pool, tmp_path / "list.csv", weights=teacher) as served:
        page, accepted = open_tab(served.url), 0
        for _ in range(60):
            if page.locator("#score").is_visible() and accepted:
                break
            marked = shown(page, ".tile[aria-selected=true]")
            kind = kind_of(shown(page, ".framed")[0])
            if not marked:
                assert page.locator("#accept").is_hidden() or "left out" in page.inner_text("#title")
            for name in marked:
                press(page, *["Space"] * (kind_of(name) != kind), "ArrowRight")
            if marked and f" {kind}" in page.inner_text("#accept") and page.locator("#accept").is_visible():
                press(page, "Enter")
                accepted += 1
            else:
                page.keyboard.type(kind)
                press(page, "Enter")
        labels = read_labels(served.out)
        assert accepted and len(labels) > 60 and all(label == kind_of(name) for name, label in labels.items())
        assert not labels.keys() & set(shown(page, ".tile:not(.done)"))  # what is only suggested is not stored
        expect(page.locator("#counts")).to_contain_text(f"{len(labels)} labelled")
        drawn = sum(row["chosen"] == "random" for row in read_rows(served.out))
        expect(page.locator("#progress")).to_contain_text(f"On {drawn} random images")
        expect(page.locator("#interval")).to_contain_text("95% interval: ")

        press(page, "Control+s")
        expect(page.locator("#status")).to_contain_text("list_classifier.pth")
        page.locator("#finish").press("Enter")
        expect(page.locator("#curtain")).to_contain_text(f"{len(labels)} labels in list.csv")
        assert served.launch.wait().code == 0 and (tmp_path / "list_classifier.pth").exists()


def test_leaving_out_the_large_view_skipping_and_undoing(open_tab, pool, tmp_path):
    start = prefill(out := tmp_path / "list.csv", pool)
    with Served(pool, out) as served:
        page = open_tab(served.url)
        names = shown(page)
        kind = kind_of(names[0])
        press(page, "ArrowRight", "Space")
        page.click("#tile-2")
        page.click("#tile-20", modifiers=["Shift"])
        press(page, "Enter")
        after_first = start | dict.fromkeys([names[0], *names[3:20]], kind)
        assert read_labels(out) == after_first and page.inner_text("#title") == "6 left out"

        press(page, "+")
        expect(page.locator("#large-name")).to_have_text(names[20])
        expect(page.locator("#large")).to_have_js_property("naturalWidth", 16)
        press(page, "2", "Escape", "-")
        assert read_labels(out) == after_first | {names[20]: "green", names[21]: "?"}
        press(page, "Enter")
        assert not set(shown(page)) & set(names[:1] + names[3:22])
        press(page, "Control+z", "Control+z", "Control+z")
        assert read_labels(out) == start and shown(page, ".tile[aria-selected=true]") == [names[0], *names[3:20]]

        page.keyboard.down("Enter")
        for _ in range(5):  # a key that is held down, and so repeats
            settle(page)
            page.keyboard.down("Enter")
        assert read_labels(out) == after_first


def test_names_stay_text_through_adding_renaming_and_merging(open_tab, tmp_path):
    markup = "<img src=x onerror=alert(1)>"
    pool = make_kinds(tmp_path / "pool", 10)
    for path in list(pool.iterdir()):
        path.rename(path.with_stem(f"{path.stem}<b>&amp;"))
    with Served(pool, tmp_path / "list.csv") as served:
        page = open_tab(served.url)
        press(page, "+")
        assert page.inner_text("#large-name").endswith("<b>&amp;.png")
        type_class(page, markup)
        type_class(page, "=SUM(1)")
        type_class(page, "NA")
        expect(page.locator("#status")).to_contain_text("Not saved. 'NA' stands for no label")
        page.keyboard.type("spare")
        press(page, "Shift+Enter")
        assert page.locator("#classes .name").all_inner_texts() == [markup, "=SUM(1)", "spare"]
        assert list(read_labels(served.out).values()) == [markup, "'=SUM(1)'"] and not page.query_selector("[onerror]")

        page.keyboard.type("/sum")
        page.keyboard.press("F2")
        page.keyboard.type("SPARE\n")
        expect(page.locator("#edit .error")).to_contain_text("There is a class 'spare' already")
        page.fill("#new-name", "total")
        page.keyboard.press("Enter")
        expect(page.locator("#edit")).to_be_hidden()
        press(page, "2")
        assert list(read_labels(served.out).values()) == [markup, "total", "total"]
        page.get_by_label(f"Edit {markup}").click()
        page.select_option("#other-class", "total")
        page.click("#merge")
        expect(page.locator("#classes .name")).to_have_text(["total", "spare"])
        assert set(read_labels(served.out).values()) == {"total"}
        press(page, "Control+z")
        assert list(read_labels(served.out).values()) == [markup, "total", "total"]


def test_doubtful_labels_are_kept_or_corrected(open_tab, pool, tmp_path):
    right = prefill(out := tmp_path / "list.csv", pool, 15)
    out.write_text(out.read_text().replace("red_3.png,red", "red_3.png,blue").replace("_4.png,green", "_4.png,red"))
    with Served(pool, out) as served:
        page = open_tab(served.url)
        expect(page.locator("#review")).to_contain_text("Review 2 doubtful")
        press(page, "!")
        corrected, kept = shown(page)
        assert {corrected, kept} == {"red_3.png", "green_4.png"}
        press(page, "Shift+Enter", "Enter")
        expect(page.locator("#review")).to_be_hidden()
        assert [name for name, label in read_labels(out).items() if label != right[name]] == [kept]
        assert {row["chosen"] for row in read_rows(out)} == {""}
        page.get_by_title("Show the images of blue").click()
        settle(page)
        assert set(shown(page)) == {name for name, label in read_labels(out).items() if label == "blue"}


def test_a_second_tab_an_older_copy_a_full_disk_and_a_kill_lose_nothing(open_tab, pool, tmp_path):
    prefill(out := tmp_path / "list.csv", pool)
    opened = out.read_text()
    with Served(pool, out) as served:
        first, second = open_tab(served.url), open_tab(served.url)
        for page in (first, second):
            page.get_by_title("Show the images of red").click()
            settle(page)
        press(first, "2")
        press(second, "3")
        expect(second.locator("#status")).to_contain_text("1 image got another label elsewhere")
        second.close()
        press(first, "Escape")
        press(first, "Enter")
        confirmed = read_labels(out)
        assert confirmed["red_0.png"] == "green" and len(confirmed) == 18 + 24

        out.write_text(opened.replace("blue_5.png,blue", "blue_5.png,navy"))
        expect(first.locator("#notice")).to_contain_text("older copy")
        expect(first.locator("#classes .name").last).to_have_text("navy")
        assert read_labels(out) == (confirmed := confirmed | {"blue_5.png": "navy"})

        process, unlimited = psutil.Process(served.process.pid), psutil.RLIM_INFINITY
        process.rlimit(psutil.RLIMIT_FSIZE, (10, unlimited))
        press(first, "1")
        expect(first.locator("#status")).to_contain_text("Not saved. Cannot write")
        assert not shown(first, ".done") and read_labels(out) == confirmed
        process.rlimit(psutil.RLIMIT_FSIZE, (unlimited, unlimited))
        press(first, "1")
        counted = first.inner_text("#counts")
        served.process.kill()
        served.process.join()
        press(first, "1")
        expect(first.locator("#status")).to_contain_text("Not saved. The server does not answer")
        expect(first.locator("#problem")).to_be_visible()
    labels = read_labels(out)
    assert confirmed.items() < labels.items() and counted.startswith(f"{len(labels)} labelled")


def wait_after_the_features():
    store_features = pool_module.store_features

    def waiting(*arguments):
        stored = store_features(*arguments)
        wait_for(Path(os.environ["GATE"]).exists)
        return stored

    pool_module.store_features = waiting


def test_it_shows_its_start_and_works_narrow_under_a_proxy_while_other_pages_are_refused(
    open_tab, browser, pool, tmp_path, monkeypatch
):
    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith("/prefix/"):
                return self.send_error(404)  # which is a page of another origin
            connection = http.client.HTTPConnection("127.0.0.1", served.port)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            connection.request(self.command, self.path.removeprefix("/prefix"), body, dict(self.headers))
            response = connection.getresponse()
            self.send_response(response.status)
            for header in response.getheaders():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(response.read())

        do_POST = do_GET

    monkeypatch.setenv("GATE", str(tmp_path / "go"))
    with (
        Served(pool, tmp_path / "list.csv", before=wait_after_the_features, waits=False) as served,
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy,
    ):
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        page = open_tab(f"http://localhost:{proxy.server_port}/prefix/{served.token}", waits=False)
        page.set_viewport_size({"width": 380, "height": 740})
        expect(page.locator("#curtain")).to_contain_text("300 of 300")
        (tmp_path / "go").touch()
        expect(page.locator(".tile")).to_have_count(12)
        for tile in page.locator(".tile").all():
            expect(tile).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") == 380
        type_class(page, "first")
        assert len(labels := read_labels(served.out)) == 12

        with browser.new_page() as other:
            other.goto(f"http://127.0.0.1:{proxy.server_port}/other")
            attempts = """async (url) => {
                const body = JSON.stringify({images: [{id: 299, label: ""}], label: "theirs"});
                const picture = Object.assign(new Image(), {src: url + "image/0/small"});
                await fetch(url + "label", {method: "POST", body, mode: "no-cors"}).catch(() => null);
                const json = {method: "POST", body, headers: {"Content-Type": "application/json"}};
                const tried = [fetch(url + "label", json), fetch(url + "state"), picture.decode()];
                return (await Promise.allSettled(tried)).map(({status}) => status);
            }"""
            assert other.evaluate(attempts, served.url) == ["rejected"] * 3
        assert read_labels(served.out) == labels
        proxy.shutdown()
