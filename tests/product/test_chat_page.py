"""The chat page, in a real browser."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
from agent_model import THOUGHT, write_agent_model
from harness import Server, environment, wait_for
from playwright.sync_api import expect
from scripted_server import Script, ScriptedServer
from test_pictures import PICTURES, WIDE, data_url
from tuned import ADAPTER

KEY = "sk-page-key"
MARKDOWN = (
    """# Plan
Some **bold**, *slanted* and `a < b` text, 2*3*4 and snake_case_name. See [the docs](https://example.com/a_(b)).

1. First
   - inner
2. Second

> Quoted

| Name | Count |
|---|--:|
| mill | 3 |

```python
print("<b>" * 2)  # """
    + "long " * 40
    + """
```
"""
)
HOSTILE = """<img src=x onerror="document.title=1"><script>document.title=2</script>
[click](javascript:document.title=3) ![spy](https://example.com/?chat) <a href="https://example.com">a</a>
```"><img src=x>
</code></pre><img src=x>"""


def saying(*deltas, pause=0.0):
    chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    usage = {"prompt_tokens": 9, "completion_tokens": 42}
    end = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}], "usage": usage}
    return Script(records=[(pause * index, record) for index, record in enumerate([*chunks, end])])


@pytest.fixture(scope="module")
def far():
    with ScriptedServer() as server:
        yield server


@pytest.fixture(scope="module")
def gateway(far):
    with Server(f"base={far.url}", "--adapter", "tuned") as server:
        yield server


@contextmanager
def opened(browser, server, expected_faults=(), **options):
    """The page must ask nothing of any other address, and break no rule of its policy."""
    with browser.new_context(**options) as context:
        page, asked, faults = context.new_page(), [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.goto(server.url)
        yield page
    assert all(url.startswith((server.url, "data:")) for url in asked), asked
    assert all(any(expected in fault for expected in expected_faults) for fault in faults), faults


def ask(page, text):
    expect(page.get_by_label("Message")).to_be_focused()
    page.keyboard.type(text)
    page.keyboard.press("Enter")


def answered(page):
    expect(page.get_by_role("button", name="Retry")).to_be_visible()
    return page.locator("article").last


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (360, "dark")])
def test_markdown_is_rendered_reasoning_is_folded_and_the_page_fits(browser, far, gateway, width, scheme):
    parts = [{"content": MARKDOWN[at : at + 7]} for at in range(0, len(MARKDOWN), 7)]
    far.script = lambda _: saying({"reasoning": "Let me see."}, *parts, pause=0.005)
    with opened(browser, gateway, viewport={"width": width, "height": 740}, color_scheme=scheme) as page:
        ask(page, "Plan?")
        answer = answered(page)
        shown = {
            tag: answer.locator(tag).all_inner_texts()
            for tag in ["h2", "strong", "em", "p code", "ol ul", "blockquote", "td"]
        }
        assert list(shown.values()) == [
            ["Plan"],
            ["bold"],
            ["slanted"],
            ["a < b"],
            ["inner"],
            ["Quoted"],
            ["mill", "3"],
        ]
        assert answer.locator("ol > li").count() == 2 and "2*3*4 and snake_case_name" in answer.inner_text()
        expect(answer.locator("pre")).to_contain_text('print("<b>" * 2)')
        expect(answer.get_by_role("link")).to_have_attribute("href", "https://example.com/a_(b)")
        expect(answer.locator("footer")).to_contain_text(
            re.compile(r"42 tokens · [\d.]+ tokens/s · first after [\d.]+ s · base")
        )

        expect(answer.get_by_text("Let me see.")).to_be_hidden()
        answer.locator("summary").press("Enter")
        expect(answer.get_by_text("Let me see.")).to_be_visible()
        assert page.evaluate("[document.documentElement, scroller].map((it) => it.scrollWidth)") == [width] * 2
        paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (int(re.search(r"\d+", paper)[0]) < 128) == (scheme == "dark")


def test_what_a_model_writes_stays_text(browser, far, gateway):
    deep = ["> " * 5000 + "a", "\n".join(" " * 2 * depth + "- a" for depth in range(100)), "*a [b `c _d " * 3000]
    far.script = lambda _: saying({"reasoning": HOSTILE}, *({"content": f"{it}\n\n"} for it in [*deep, HOSTILE]))
    with opened(browser, gateway, ["Trusted"]) as page:
        ask(page, "<img src=x>")
        answer = answered(page)
        assert page.title() == "Tailrace" and page.locator("#turns :is(img, script)").count() == 0
        assert "[click](javascript:document.title=3)" in answer.inner_text() and "<script>" in answer.inner_text()
        assert all(link.get_attribute("href").startswith("https://") for link in answer.get_by_role("link").all())
        # Even a fault in the page's own code could not make markup of it.
        assert "TrustedHTML" in page.evaluate(
            "() => { try { turns.innerHTML = 'a' } catch (error) { return error.message } }"
        )


def test_settings_pictures_and_the_chat_reach_the_model_and_outlive_a_reload(browser, far, gateway):
    far.script = lambda _: saying({"content": "A picture."})
    with opened(browser, gateway) as page:
        page.get_by_label("Model or adapter").select_option("tuned")
        page.get_by_role("button", name="Settings").click()
        for label, value in {
            "System prompt": "Don't\nramble.",
            "Temperature": "0.3",
            "Top-k": "7",
            "Max tokens": "50",
        }.items():
            page.get_by_label(label).fill(value)
        page.locator("#files").set_input_files(PICTURES / "wide.png")
        expect(page.get_by_alt_text("Picture 1")).to_be_visible()
        page.get_by_label("Message").focus()
        ask(page, "What's $this?")
        answered(page)
        sent = far.seen[-1]["body"]
        content = [
            {"type": "image_url", "image_url": {"url": data_url(WIDE)}},
            {"type": "text", "text": "What's $this?"},
        ]
        assert sent["messages"] == [
            {"role": "system", "content": "Don't\nramble."},
            {"role": "user", "content": content},
        ]
        assert [sent[key] for key in ("model", "temperature", "top_k", "max_tokens")] == ["tuned", 0.3, 7, 50]

        page.reload()
        expect(answered(page)).to_contain_text("A picture.")
        assert page.get_by_alt_text("A picture that you sent").evaluate("(image) => image.naturalWidth") > 0
        page.get_by_role("button", name="Code").click()
        curl, python = page.locator("#snippets code").all_text_contents()
        for command in (["bash", "-c", curl], [sys.executable, "-c", python]):
            count = len(far.seen)
            assert "A picture." in subprocess.check_output(
                command, text=True, env=environment(None), stderr=subprocess.DEVNULL
            )
            assert [seen["body"] for seen in far.seen[count:]] == [sent]

        page.keyboard.press("Escape")
        page.get_by_role("button", name="New chat").click()
        expect(page.locator("article")).to_have_count(0)


def test_an_answer_is_stopped_and_retried_by_keyboard(browser, far, gateway):
    far.script = lambda _: saying(*[{"content": "word "}] * 1000, pause=0.05)
    with opened(browser, gateway, ["400"]) as page:
        ask(page, "Go on.")
        expect(page.locator(".answer")).to_contain_text("word word")
        page.keyboard.press("Escape")
        expect(answered(page)).to_contain_text("Stopped")
        wait_for(lambda: gateway.health()["running"] == 0)

        for script, shown in [
            (Script(status=400, text="too long"), "too long"),
            (saying({"content": "Done."}), "Done."),
        ]:
            far.script = lambda _, script=script: script
            page.keyboard.press("Shift+Tab")
            expect(page.get_by_role("button", name="Retry")).to_be_focused()
            page.keyboard.press("Enter")
            expect(page.locator("article").last).to_contain_text(shown)
            answered(page)
        assert page.locator("article").count() == 2 and len(far.seen[-1]["body"]["messages"]) == 1


def test_it_asks_for_the_key_and_offers_only_models_that_chat(browser, tmp_path, tiny):
    models = [f"plain={tiny}", f"agent={write_agent_model(tmp_path)}", "--adapter", f"tuned@plain={ADAPTER}"]
    with Server(*models, "--api-key", KEY) as server, opened(browser, server, ["401"]) as page:
        for key, problem in [("wrong", ""), (KEY, "That key is wrong.")]:
            expect(page.locator("#key-problem")).to_have_text(problem)
            expect(page.locator("#key")).to_be_focused()
            page.keyboard.type(key)
            page.keyboard.press("Enter")
        ask(page, "Q")
        expect(answered(page).locator(".reasoning")).to_contain_text(THOUGHT)
        assert page.locator("#model option").all_inner_texts() == ["agent"]
        expect(page.get_by_role("button", name="Picture")).to_be_hidden()
        page.get_by_role("button", name="Code").click()
        assert "TAILRACE_API_KEY" in (code := page.locator("#snippets").inner_text()) and KEY not in code


def test_other_clients_and_other_origins_get_what_they_did(gateway):
    java = "text/html, image/gif, image/jpeg, *; q=.2, */*; q=.2"
    for headers in ({}, {"Accept": "*/*"}, {"Accept": java}):
        assert json.loads(gateway.call("GET", "/", None, headers)[1]) == {"status": "Healthy"}

    def status(server, host, origin):
        return server.call("GET", "/v1/models", None, {"Host": host, "Origin": origin})[0]

    own = f"127.0.0.1:{gateway.port}"
    origins = [f"http://{own}", "http://127.0.0.1:1", f"http://{own}.example", "null"]
    assert [status(gateway, own, origin) for origin in origins] == [200, 403, 403, 403]
    # Where any name is let through, a page whose name was made to resolve here would seem to be the server's own.
    with Server(gateway.url, "--allow-host", "*,chat.example") as server:
        assert [status(server, name, f"https://{name}") for name in ("chat.example", "rebound.example")] == [200, 403]
