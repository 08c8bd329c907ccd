"""The status page, and what other pages can do to the daemon, in a real browser."""

from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cacheproxy import Client
from cacheproxy._demo.bucket import Behaviour
from tests.support.browsers import REBOUND
from tests.support.daemons import HOST, eventually
from tests.support.tokens import TOKEN

MARKUP = "<img src=x onerror=document.title=1><b>bold</b>"


def text(browser, selector):
    return browser.execute_script("return document.querySelector(arguments[0]).innerText", selector)


def headline(browser):
    return eventually(lambda: (words := text(browser, "#headline")) != "Connecting" and words)


class _BlankPage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(b"<p>another site")

    def log_message(self, *_):
        pass


@pytest.fixture
def other_site():
    with ThreadingHTTPServer((HOST, 0), _BlankPage) as server, ThreadPoolExecutor() as pool:
        pool.submit(server.serve_forever, 0.01)
        yield f"http://{HOST}:{server.server_port}/"
        server.shutdown()


def test_it_shows_what_is_pinned(bucket, daemon, browser):
    bucket.put("k", bytes(2000))
    Client(daemon.url).pin(bucket.url("k"))
    browser.get(daemon.url)
    headline(browser)
    assert text(browser, "#fill-note").endswith("; 2 kB kept by 1 pin")


def test_it_shows_reads_jobs_the_cache_and_the_origin_with_names_as_text(bucket, daemon, browser):
    keys = [f"k{number}" for number in range(4)]
    for key in keys:
        bucket.put(key, bytes(1000))
    urls = [bucket.url(key) for key in (*keys, MARKUP)]
    daemon.request("POST", "/v1/manifests", {"urls": urls, "job": MARKUP, "id": "m"})
    daemon.get("/v1/manifests/m?wait=30")
    for key in keys[:3]:
        daemon.get(f"/s3/data/{key}")

    browser.get(daemon.url)
    assert headline(browser) == "The trainer is not waiting on data"
    assert text(browser, "#hit-rate-note") == "100% since the start"
    assert text(browser, "#reads-note") == "3 since the start"
    job = [cell.strip() for cell in text(browser, "#jobs").split("\t")]
    assert (job[0], job[3], job[5], job[7]) == (MARKUP, "3 of 5", "4 kB", "1")
    assert job[4] == f"{daemon.status()['jobs'][0]['lead_objects']} objects"
    assert text(browser, "#failures").startswith(bucket.url(MARKUP))
    assert text(browser, "#fill").endswith(" of 1 GB")
    assert text(browser, "#origins").startswith("s3\tno recent errors")
    assert len(browser.find_elements("css selector", "#reads-chart polygon")) == 4
    assert not browser.find_elements("css selector", "main img, main b")

    loaded = browser.execute_script(
        "return performance.getEntriesByType('resource').map(r => r.name)"
    )
    assert set(loaded) == {f"{daemon.url}/v1/status", f"{daemon.url}/v1/history"}
    assert browser.get_log("browser") == []


def test_it_follows_a_daemon_from_idle_to_waiting_to_gone(bucket, daemon, browser):
    browser.get(daemon.url)
    assert headline(browser) == "Idle"
    assert "NaN" not in browser.find_element("id", "figures").get_attribute("innerHTML")

    bucket.behaviour = Behaviour(latency_s=1)
    bucket.put("k", b"late")
    daemon.get("/s3/data/k")
    eventually(lambda: headline(browser) == "The trainer is waiting on data")
    assert "Post a manifest" in text(browser, "#advice")

    daemon.stop()
    eventually(lambda: headline(browser) == "The daemon does not answer")


def test_it_asks_for_the_token(start_daemon, token_flag, browser):
    browser.get(start_daemon(token_flag).url)
    assert headline(browser) == "This daemon needs its token"
    for typed, outcome in [("a-guess", "That is not this daemon's token"), (TOKEN, "Idle")]:
        browser.find_element("id", "token").send_keys(typed + "\n")
        eventually(lambda outcome=outcome: headline(browser) == outcome)
    assert TOKEN not in browser.current_url


def test_an_objects_script_runs_on_no_port(bucket, start_daemon, browser):
    daemon = start_daemon("--s3-listen=0", "--gcs-listen=0")
    page = b"<p>inert</p><script>document.querySelector('p').innerText = 'ran'</script>"
    bucket.put("page", page, headers={"Content-Type": "text/html"})
    browser.get(f"data:text/html,{page.decode()}")
    assert text(browser, "p") == "ran"
    for port, path in [("http", "/s3/data/page"), ("s3", "/data/page"), ("gcs", "/data/page")]:
        browser.get(daemon.context.addresses[port] + path)
        assert browser.find_element("tag name", "p").text == "inert"


def test_another_site_can_link_to_the_page_and_do_nothing_else(bucket, daemon, browser, other_site):
    bucket.put("k", b"private")
    browser.get(other_site)
    browser.execute_async_script(
        """const [url, done] = arguments;
        const body = JSON.stringify({urls: ["s3://data/k"]});
        const image = {referrerPolicy: "no-referrer", src: `${url}/s3/data/k`};
        Promise.allSettled([
          fetch(`${url}/v1/manifests`, {method: "POST", mode: "no-cors", body}),
          Object.assign(new Image(), image).decode(),
        ]).then(() => done());""",
        daemon.url,
    )
    assert daemon.metrics().total("cacheproxy_refused_requests_total", guard="cross_site") == 2
    browser.execute_script("location = arguments[0]", daemon.url)
    eventually(lambda: browser.title == "cacheproxy")
    assert headline(browser) == "Idle"

    browser.get(f"http://{REBOUND}:{daemon.port}/s3/data/k")
    assert "--allow-host" in browser.page_source
    assert bucket.count() == 0


def test_it_shows_each_of_several_disks(start_daemon, browser, tmp_path):
    (tmp_path / "<b>").write_text("not a folder")
    daemon = start_daemon(f"--cache-dir={tmp_path}/<b>")
    browser.get(daemon.url)
    assert headline(browser) == "A disk of the cache is failing or missing"
    rows = [row.split("\t")[:2] for row in text(browser, "#disks").splitlines()]
    assert rows == [[str(daemon.cache_dir), "ok"], [f"{tmp_path}/<b>", "missing"]]
