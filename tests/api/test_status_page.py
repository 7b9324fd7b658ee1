"""The pages, in a real browser over real servers."""

import re
from contextlib import closing

import httpx
import pytest

from tests.support.browser import chromium, expect
from tests.support.servers import Server

pytestmark = pytest.mark.slow

HTML = '<img src=x onerror="document.title=1"><script>document.title=2</script><b>bold</b>&amp;'
SECRET = "Zanzibar keeps its quinces under the seventh floorboard"


@pytest.fixture(scope="module")
def guarded():
    """On real weights, so that an answer lasts long enough to be stopped."""
    flags = ("--role", "decode", "--served-model-name", "relay's model")
    with Server(*flags, "--kv-cache-memory-bytes", "16M", api_key="sk-test-secret") as server:
        yield server
        assert "Traceback" not in server.output, server.output


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Any script error, breach of the page's policy, or request to another host fails the test."""
    problems, hosts = [], set()
    with closing(browser.new_context()) as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda line: "Failed to load" in line.text or problems.append(line.text))
        page.on("request", lambda request: hosts.add(httpx.URL(request.url).netloc))
        yield page
        assert not problems
        assert len(hosts - {b""}) == 1


def row_of(page, reply):
    return page.locator(f'.request[data-id="{reply["id"].removeprefix("cmpl-")}"]')


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_workers_plots_and_a_hand_off_are_shown_but_no_text(page, split):
    reply = split.complete(SECRET, max_tokens=4, ignore_eos=True)
    page.goto(split.url)
    expect(page.locator(".worker h2")).to_have_text(["prefill-0", "decode-0"])
    free = split.worker("decode")["blocks"]["free"]
    expect(page.locator(".worker.decode li.free")).to_have_text(f"{free:,} free")
    row = row_of(page, reply)
    expect(row).to_contain_text(f"{reply['usage']['prompt_tokens']} in, 4 out")
    expect(row.locator(".route")).to_have_text("Handed off")
    expect(row.locator(".lane small")).to_have_text(["decode-0", "prefill-0"])
    prefill, transfer, decode = (
        row.locator(f".track .{stage}").last.bounding_box()
        for stage in ("prefill", "transfer", "decode")
    )
    assert prefill["x"] < transfer["x"] <= decode["x"]
    row.locator("summary").click()
    expect(row.locator(".story")).to_contain_text(re.compile(r"transfer [\d.]+ m?s"))
    expect(page.locator("#plots .dots").last).to_have_attribute("d", re.compile(r"^M\d+ 0\.\d"))
    assert "quinces" not in page.content() + split.http.get("/activity").text

    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_html_from_the_model_stays_text(page, lone):
    # Both answers come from the server: one by a bias on "<", and a whole attack by an echo.
    def force(route):
        (token,) = lone.complete("<", max_tokens=1)["choices"][0]["prompt_token_ids"]
        forced = {"max_tokens": 2, "logit_bias": {str(token): 100}, "temperature": 0}
        route.continue_(post_data=route.request.post_data_json | forced)

    def echo(route):
        sent.append(route.request.post_data_json["messages"])
        body = {"prompt": HTML, "echo": True, "max_tokens": 0, "stream": True}
        route.continue_(url=f"{lone.url}/v1/completions", post_data=body)

    sent = []
    page.goto(lone.url)
    page.route("**/v1/chat/completions", force, times=1)
    say(page, HTML)
    expect(page.locator(".assistant")).to_have_text("<<Cut off at the token limit.")
    expect(page.locator("#send")).to_have_text("Send")
    page.route("**/v1/chat/completions", echo, times=1)
    say(page, "Again")
    expect(page.locator(".assistant > span")).to_have_text(["<<", HTML])
    expect(page.locator(".user")).to_have_text([HTML, "Again"])
    assert [message["content"] for message in sent[0]] == [HTML, "<<", "Again"]
    assert page.locator("#messages :is(img, script, b)").count() == 0
    assert page.title() == "Ekiden"


def test_the_key_is_asked_for_and_an_answer_can_be_stopped(page, guarded):
    shell = httpx.get(guarded.url, trust_env=False)
    assert (shell.status_code, shell.text) == (401, guarded.http.get("/").raise_for_status().text)
    assert "relay's model" not in shell.text
    assert "default-src 'none'" in shell.headers["Content-Security-Policy"]
    assert httpx.get(f"{guarded.url}/activity", trust_env=False).status_code == 401

    page.goto(guarded.url)
    page.get_by_label("API key").fill("wröng…")
    page.get_by_role("button", name="Open").click()
    expect(page.locator("#lock-error")).to_have_text("That key was refused.")
    expect(page.locator("main")).to_be_hidden()
    page.get_by_label("API key").fill(guarded.api_key)
    page.get_by_role("button", name="Open").click()
    expect(page.locator("#model")).to_have_text("relay's model")
    page.reload()
    expect(page.locator("#model")).to_have_text("relay's model")

    page.route(
        "**/v1/chat/completions",
        lambda route: route.continue_(
            post_data=route.request.post_data_json | {"ignore_eos": True}
        ),
    )
    say(page, "Count.")
    expect(page.locator(".assistant > span")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".request").first).to_contain_text("aborted")
    expect(page.locator(".request .route").first).to_have_text("Not split")
    guarded.wait_idle()


def test_the_api_page_asks_for_the_key_and_does_without_its_cdn(browser, guarded):
    shell = httpx.get(f"{guarded.url}/docs", trust_env=False)
    assert (shell.status_code, "relay's model" in shell.text) == (401, False)
    assert shell.text.count('"https://') == shell.text.count('integrity="sha384-') == 2
    with closing(browser.new_context()) as context:
        page = context.new_page()
        page.route(re.compile("^https:"), lambda route: route.abort())
        page.goto(f"{guarded.url}/docs")
        page.get_by_label("API key").fill(guarded.api_key)
        page.get_by_role("button", name="Open").click()
        expect(page.locator("#plain")).to_contain_text("relay's model")
