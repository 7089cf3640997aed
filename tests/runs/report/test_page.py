import browser
import made_up_runs as made_up
import pytest

from rollhouse.runs.report.content import Group, Record
from rollhouse.runs.report.page import render

HOSTILE = "</script></title></pre>'\"><img src=x onerror=alert(1)><!-- {{ 7 * 7 }} é梨"
FIRST_PIXEL = """async image => {
    await image.decode();
    const context = new OffscreenCanvas(1, 1).getContext("2d");
    context.drawImage(image, 0, 0);
    return context.getImageData(0, 0, 1, 1).data[0];
}"""


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as running:
        yield running


@pytest.fixture
def visit(chromium, tmp_path):
    """Opens a report, and fails the test if the page logs an error or asks for anything outside itself."""
    page = chromium.new_page()
    file = tmp_path / "report.html"
    complaints = []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("request", lambda request: request.url.startswith(("data:", file.as_uri())) or complaints.append(request))
    page.clock.install(time=0)
    page.clock.pause_at(3600)

    def visit(*groups):
        file.write_text(render(groups), encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield visit
    page.close()
    assert complaints == []


def test_an_episode_plays_pauses_and_scrubs(visit):
    page = visit(made_up.group())
    clip = page.locator(".clip").first
    button = clip.get_by_role("button")

    def shown():
        texts = [clip.locator(part).inner_text() for part in (".position", ".action", "button")]
        return (*texts, clip.locator("img").evaluate(FIRST_PIXEL))

    assert shown() == ("0 / 6", "start", "Play", 0)
    button.click()
    page.clock.run_for(600)
    assert shown() == ("2 / 6", "pick pear 2", "Pause", 40)
    button.click()
    page.clock.run_for(5000)
    assert shown() == ("2 / 6", "pick pear 2", "Play", 40)
    clip.get_by_role("slider").fill("5")
    assert shown() == ("5 / 6", "pick pear 5", "Play", 100)
    assert clip.locator(".reward").inner_text() == "reward 0.5 · sum 2.5"
    button.click()
    page.clock.run_for(5000)
    assert shown() == ("6 / 6", "pick pear 6", "Play", 120)
    button.click()
    assert shown() == ("0 / 6", "start", "Pause", 0)
    assert page.locator(".clip .facts b").all_inner_texts() == ["Success", "Failure"]


def test_splits_show_their_rates_and_intervals(visit):
    row = visit(made_up.group()).locator("#splits tbody", has_text="new_scenes")
    assert row.locator("td").nth(1).inner_text() == "90% 82.6% to 94.5%"
    assert row.locator(".fill").bounding_box()["width"] / row.locator(".track").bounding_box()["width"] == (
        pytest.approx(0.9, abs=0.01)
    )


def test_configs_stand_side_by_side(visit):
    page = visit(made_up.group("three", seeds=3, lr=0.1), made_up.group("one", lr=0.2))
    chart = page.locator('[data-metric="train/success"]')
    assert (chart.locator(".curve").count(), chart.locator(".band").count()) == (2, 1)
    chart.locator(".plot").hover()
    assert ["3 seeds" in text for text in chart.locator(".readings > div").all_inner_texts()] == [True, False]
    assert page.locator(".differs th").all_inner_texts() == ["seed", "lr"]


@pytest.mark.parametrize("copies", [1, 2])
def test_users_text_stays_text(visit, copies):
    group = made_up.group(HOSTILE, seeds=2, splits=[HOSTILE], metric=HOSTILE, agent=HOSTILE, **{HOSTILE: HOSTILE})
    group.clips = [made_up.clip(action=HOSTILE, text=HOSTILE, instruction=HOSTILE, split=HOSTILE)]
    group.split = HOSTILE
    group.notes, group.env_kwargs, group.clips_from = [HOSTILE], {"tasks": HOSTILE}, HOSTILE
    page = visit(*[group] * copies)
    page.get_by_role("slider").first.fill("1")
    assert page.locator("img").count() == 0
    places = "h3 .note .name .splits .instruction .facts .action .view #metrics .config"
    assert [place for place in places.split() if HOSTILE not in page.locator(place).first.text_content()] == []


@pytest.mark.parametrize("copies", [1, 3])
def test_the_page_fits_a_phone(visit, copies):
    long = "w" * 200
    group = made_up.group(long, seeds=2, splits=[long], metric=long, **{long: long})
    group.split = long
    group.clips.append(made_up.clip(text=long, instruction=long, split=long))
    page = visit(*[group] * copies)
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_page_follows_the_colour_scheme(visit):
    page = visit(made_up.group())
    red = "Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0])"
    assert page.evaluate(red) > 200
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(red) < 50


def test_sections_without_data_are_left_out():
    html = render([Group("bare", [Record("bare", {"agent": "ppo", "env": "CartPole-v1"}, [])])])
    assert (html.count("<h2>"), "<h2>Config</h2>" in html) == (1, True)
