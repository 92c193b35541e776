"""The status page in Chromium, in front of real daemons."""

import os
import shutil
from contextlib import closing

import pytest

from kvtransfer import Trust
from tests.checkpoints import random_prompt
from tests.cluster import Cluster
from tests.waiting import wait_until

pytestmark = pytest.mark.browser

QUIET = "gpu quic background-networking component-update sync"
MARKUP = "<img src=x onerror=alert(1)><script>alert(1)</script>"


@pytest.fixture(scope="module")
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    return expect


@pytest.fixture
def page():
    """It must raise no error, break no policy, and ask no other server for anything."""
    from playwright.sync_api import sync_playwright

    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert program, "these tests need chromium on PATH, or its path in CHROMIUM"
    flags = [f"--disable-{name}" for name in QUIET.split()]
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=program, args=flags)) as browser,
    ):
        page, troubles, asked = browser.new_page(), [], set()
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("dialog", lambda dialog: troubles.append(dialog))
        page.on("console", lambda line: "Policy" in line.text and troubles.append(line.text))
        page.on("request", lambda request: asked.add(request.url))
        yield page
        assert not troubles
        assert asked == {page.url + path for path in ("", "cluster", "requests")}


def test_the_page_follows_a_cluster_through_a_death(page, expect, llama):
    with Cluster(llama, options=("--device", "cpu", "--threads", 1), decode=((), ())) as cluster:
        page.goto(cluster.url)
        expect(page.locator("#health")).to_have_text("3 of 3 workers ready")
        expect(page.locator(".worker .engine")).to_have_text(["embedded"] * 3)
        expect(page.locator("#timeline")).to_have_text("No request has come yet.")
        group = page.locator("#groups .panel > *")
        fingerprint = cluster.workers("prefill")[0]["fingerprint"]
        expect(group).to_have_text(["P1 D1 D2", fingerprint, "disaggregated"])

        answers = [cluster.complete(random_prompt(200, seed), max_tokens=4) for seed in range(4)]
        rows = page.locator(".row:not(.axis)")
        expect(rows.locator("i.transfer")).to_have_count(4)
        expect(rows.locator("code")).to_have_text([answer["id"][5:13] for answer in answers])
        expect(page.locator("#flows path:not(.live)")).to_have_count(2)
        expect(page.locator("#figures")).to_contain_text(f"{4 * 199} tokens")
        spans = cluster.http.get("/requests").json()["requests"][0]["spans"]
        assert spans["prefill"][0] < spans["transfer"][0] <= spans["prefill"][1]
        assert spans["prefill"][1] <= spans["transfer"][1] == spans["decode"][0]

        cluster.programs["decode"][0].process.kill()
        expect(page.locator("#decode .pill")).to_have_text(["unreachable", "ready"])
        expect(page.locator("#health")).to_have_text("2 of 3 workers ready")
        expect(group.first).to_have_text("P1 D2")
        cluster.complete(random_prompt(200, 5), max_tokens=4)
        expect(rows).to_have_count(5)
        expect(rows.last).to_contain_text("P1 → D2")

        cluster.programs["router"][0].process.kill()
        expect(page.locator("#health")).to_have_text("the router does not answer")


def test_the_page_asks_for_the_token_and_shows_text_as_text(page, expect, stage):
    worker = stage.worker("decode", token="token")
    stranger = stage.worker("decode", token="token", fingerprint=MARKUP)
    router = stage.router(worker, stranger, api_key="key", trust=Trust("token"))
    router.complete("a secret prompt", user=MARKUP)
    page.goto(router.url)
    for wrong in ("key", "é"):
        expect(page.locator("#login")).to_contain_text("The cluster token is missing or wrong")
        assert worker.address not in page.content()
        page.fill("#token", wrong)
        page.press("#token", "Enter")
    page.fill("#token", "token")
    page.press("#token", "Enter")
    expect(page.locator(".worker.incompatible p")).to_contain_text(MARKUP)
    page.reload()
    expect(page.locator(".row:not(.axis)")).to_have_count(1)
    assert (page.locator("img").count(), "secret" in page.content()) == (0, False)


def test_the_page_says_why_a_request_went_where_it_did(page, expect, stage):
    cold, warm, decode = map(stage.worker, ["prefill", "prefill", "decode"])
    router, prompt = stage.router(cold, warm, decode, min_remote_tokens=8), list(range(100, 180))
    warm.report(stored=warm.keys(prompt[:64]))
    wait_until(lambda: router.total("prefill", "indexed_blocks"))
    for each in (prompt, [5]):
        router.complete(each, max_tokens=1)
    page.goto(router.url)
    only = "D1, the only candidate: 0 tokens cached, 0 running."
    expect(page.locator(".why")).to_have_text(
        [
            f"P2, cache-aware among 2: 64 tokens cached, 0 running. {only}",
            f"{only} No hand-off: decode lacked fewer tokens than --min-remote-tokens.",
        ]
    )
