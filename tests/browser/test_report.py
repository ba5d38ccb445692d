"""The HTML report in print, at phone width and in dark mode."""

import base64
import re

import pytest

from reglab.report.build import write_report

from harness import run_sweep

A4_PRINTABLE_WIDTH = 703  # pixels


@pytest.fixture(scope="module")
def out(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    settings = [[f"dropout={d}", f"l2={l2}"] for d in (0, 0.2, 0.5) for l2 in (0, 1e-3)]
    run_sweep(out, *([*tiny, *setting, f"seed={seed}"] for setting in settings for seed in (0, 1)))
    write_report([out], out, with_figures=True)
    return out


def open_report(browser, out, width=1200, **options):
    page = browser.new_page(viewport={"width": width, "height": 800}, **options)
    page.requests = []
    page.on("request", lambda request: page.requests.append(request.url))
    page.goto((out / "report.html").as_uri())
    return page


def get_right_edges(page, selector):
    return page.eval_on_selector_all(
        selector, "all => all.map(e => e.getBoundingClientRect().right)"
    )


def compute_contrast(*colors):
    def compute_luminance(color):
        red, green, blue = ((int(x) / 255) ** 2.2 for x in re.findall(r"\d+", color)[:3])
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05

    return max(map(compute_luminance, colors)) / min(map(compute_luminance, colors))


def test_page_is_self_contained_with_all_runs_curves_and_downloads(browser, out):
    page = open_report(browser, out)
    assert [url for url in page.requests if not url.startswith("data:")] == [page.url]
    assert page.locator("script").count() == 0
    directories = page.locator(".runs tbody td:last-child").all_inner_texts()
    assert sorted(directories) == sorted(str(path.parent) for path in out.glob("*/result.json"))

    last = page.locator(".setting").nth(5)
    assert not last.locator(".sparkline").first.is_visible()
    last.locator("summary").click()
    assert last.locator(".sparkline").first.is_visible()
    assert last.locator(".sparkline polyline.val").count() == 2 * 2  # scores × seeds

    with page.expect_download() as download:
        page.locator("[download='loss.pdf']").click()
    assert download.value.path().read_bytes() == (out / "figures/loss.pdf").read_bytes()
    svg = base64.b64decode(page.get_attribute("[download='loss.svg']", "href").partition(",")[2])
    assert b">Cross-entropy (lower" in svg
    assert svg.count(b">dropout=") == 6


def test_print_layout_fits_a4_and_preserves_legend_colors(browser, out):
    page = open_report(browser, out, A4_PRINTABLE_WIDTH)
    page.emulate_media(media="print", color_scheme="dark")
    edges = get_right_edges(page, "td, th, figure")
    assert 0 < max(edges) <= A4_PRINTABLE_WIDTH + 1
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"
    # Strokes are printed, where backgrounds are not.
    strokes = page.eval_on_selector_all(
        "figure[aria-label=Cross-entropy] path:not([clip-path])",
        "all => all.map(e => getComputedStyle(e).stroke)",
    )
    assert len(set(strokes)) >= 6 + 2
    assert page.pdf(format="A4").startswith(b"%PDF")


def test_every_number_is_on_screen_and_labelled_at_phone_width(browser, out):
    page = open_report(browser, out, 390)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert max(get_right_edges(page, ".ranking td, .numbers td")) <= 390
    for row in page.locator(".ranking tbody tr").all():
        name, gain = (row.locator(cell).bounding_box() for cell in ("th", "[data-label=gain]"))
        assert name["y"] + name["height"] <= gain["y"] + 1  # so it cannot cover a minus sign
    script = "e => getComputedStyle(e, '::before').content"
    assert page.eval_on_selector("[data-label=gain]", script) == '"gain"'


def test_table_can_be_downloaded(browser, out):
    page, contents = open_report(browser, out), {}
    for name in ("results.tex", "results.md", "summary.csv"):
        with page.expect_download() as download:
            page.locator(f"[download='{name}']").click()
        contents[name] = download.value.path().read_bytes()
    assert contents["summary.csv"] == (out / "summary.csv").read_bytes()
    assert (
        contents["results.tex"].count(b"dropout=") == contents["results.md"].count(b"dropout=") == 6
    )


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_chart_text_has_sufficient_contrast(browser, out, scheme):
    page = open_report(browser, out, color_scheme=scheme)
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (compute_contrast(background, "0 0 0") < 2) == (scheme == "dark")
    fills = page.eval_on_selector_all(
        "figure[aria-label=Cross-entropy] text", "all => all.map(e => getComputedStyle(e).fill)"
    )
    assert len(fills) > 10
    assert min(compute_contrast(fill, background) for fill in fills) > 4.5
