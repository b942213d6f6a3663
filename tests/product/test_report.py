"""The report, in a real browser."""

import pytest
from bench_folder import bench, rows
from scripted_server import Script, ScriptedServer

MARKUP = '"><img src=x onerror="document.title=1"></script><script>document.title=2</script>'
FORMULA = "@SUM(1)<b>'x\""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")

    def script(number):
        return Script(chunks_at=(0.02, 0.04), text=MARKUP, status=500 if number == 3 else 200)

    with ScriptedServer(script) as server:
        targets = [f"{FORMULA}={server.url}", f"plain={server.url}/v1"]
        bench(
            folder, *targets, "--concurrency", "1,4", "--requests", 8, "--hourly-price", "50,1", "--slo", "latency=5s"
        )
    return folder


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_is_whole_offline_and_fits(browser, results, width):
    page, loaded, faults = browser.new_page(viewport={"width": width, "height": 740}), [], []
    page.on("request", lambda request: loaded.append(request.url))
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.goto((results / "report.html").as_uri())
    verdict = page.locator(".sentence")
    assert verdict.inner_text().startswith("Choose plain at 4 clients") and verdict.bounding_box()["y"] < 300
    assert page.locator("figure:has(svg) figcaption").all_inner_texts() == [
        "Latency against throughput",
        "Cost against latency",
        "Distribution of latency",
        "Time to first token",
        "Time per output token",
        "Latency by prompt length",
        "Time line",
    ]
    assert page.evaluate("document.documentElement.scrollWidth") <= width and "NaN" not in page.content()

    page.locator("figure").nth(1).locator("[data-tip]:has(.chosen)").hover()
    tip = page.locator("#tip")
    cost = float(rows(results / "summary.csv")[3]["cost_per_10k_transactions"])
    assert (
        "plain at 4 clients" in tip.inner_text() and 0 <= tip.bounding_box()["x"] <= width - tip.bounding_box()["width"]
    )
    assert float(tip.inner_text().split("$")[1]) == pytest.approx(cost, rel=0.05)

    page.locator("figure").nth(2).locator("[data-tip]").first.hover()
    assert FORMULA in tip.inner_text() and page.title() == f"{FORMULA} and plain"
    assert page.locator("blockquote").first.inner_text() == MARKUP * 2 and MARKUP in page.locator("ul").inner_text()
    assert page.locator("img").count() == 0 and page.locator("script").count() == 1
    assert (len(loaded), faults) == (1, [])


def test_a_name_is_no_formula(results):
    assert [row["name"] for row in rows(results / "summary.csv")] == ["'" + FORMULA] * 2 + ["plain"] * 2
