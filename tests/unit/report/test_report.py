"""dry-run --html: the data in the page, and the page in a browser."""

import base64
import gzip
import io
import itertools
import json
import os
import re
import shutil
import zlib
from collections import Counter
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace

import extra_axis
import pytest

from autostrategy.cli import main
from autostrategy.models import MODELS
from autostrategy.report.shorten import thinned
from autostrategy.utils.sizes import read_bytes, show_bytes

HOSTILE = "</script><img src=x onerror=alert(1)><!-- $data"
UNEVEN = ("3d", "--world-size", 8, "--batch-size", 19, "--seq-len", 16, "--device", "gpu", "--json")
VISITS = itertools.count()
AT_PEAK = ("peak_activation_bytes", "peak_unsharded_bytes", "peak_temporary_bytes")
SCRIPT = """
import os, sys, numpy, paddle
from autostrategy import auto
os.chdir("/")
name, layers, samples = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
block = lambda: paddle.nn.Sequential(paddle.nn.Linear(16, 64), paddle.nn.ReLU(), paddle.nn.Linear(64, 16))
model = paddle.nn.Sequential((name, paddle.nn.Sequential(*(block() for _ in range(layers)))))
engine = auto.Engine(model, paddle.nn.MSELoss(), paddle.optimizer.Adam(0.1, parameters=model.parameters()))
engine.step(*[numpy.ones((samples, 16), "float32")] * 2)
"""


def dry_run(*args, status=0):
    out, err, folder = io.StringIO(), io.StringIO(), os.getcwd()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main(["dry-run", *map(str, args)])
    os.chdir(folder)
    assert stop.value.code == status, err.getvalue()
    return (err if status else out).getvalue()


def data_in(path):
    packed = re.search(r'<script id="data"[^>]*>([^<]*)', path.read_text(encoding="utf-8"))[1]
    return json.loads(gzip.decompress(base64.b64decode(packed)))


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """A page of 8 ranks whose replicas take 10 and 9 samples, and what --json said."""
    path = tmp_path_factory.mktemp("uneven") / "report.html"
    return path, json.loads(dry_run(*UNEVEN, "--html", path))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A page of 1,024 ranks, opened on rank 300."""
    folder = tmp_path_factory.mktemp("large")
    (folder / "train.py").write_text(SCRIPT)
    strategy = {"mesh": {"mp": 8, "pp": 16}, "pipeline": {"accumulate_steps": 64, "schedule_mode": "ZBVPP"}}
    strategy["pipeline"]["vpp_degree"] = 2
    (folder / "large.yaml").write_text(json.dumps(strategy))
    options = ("--world-size", 1024, "--rank", 300, "--cluster", "a100", "--json", "--html", folder / "report.html")
    printed = dry_run(folder / "large.yaml", *options, "--script", folder / "train.py", "--", "blocks", 32, 512)
    return folder / "report.html", json.loads(printed)


@pytest.fixture(scope="module")
def tab():
    """One for all tests, as a new one takes longer than most of them."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("needs chromium on the PATH")
    playwright = pytest.importorskip("playwright.sync_api")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with playwright.sync_playwright() as driver:
        # Chromium's sandbox does not start for root.
        browser = driver.chromium.launch(executable_path=program, args=flags, chromium_sandbox=os.geteuid() != 0)
        yield browser.new_page(has_touch=True)


@contextmanager
def opened(page, path, width=1280, address="", color_scheme="light"):
    """The page must ask for nothing but itself, and raise no error or dialog."""
    url, events = f"{path.as_uri()}?{next(VISITS)}", []  # a new query loads the same file anew
    listeners = dict.fromkeys(("console", "pageerror", "dialog"), lambda event: events.append(str(event)))
    listeners["request"] = lambda request: events.append(request.url)
    for kind, listener in listeners.items():
        page.on(kind, listener)
    try:
        page.mouse.move(0, 0)
        page.set_viewport_size({"width": width, "height": 900})
        page.emulate_media(color_scheme=color_scheme)
        page.goto(url + address)
        page.wait_for_selector("summary")
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    finally:
        for kind, listener in listeners.items():
            page.remove_listener(kind, listener)
    assert {event for event in events if not event.startswith("blob:")} == {url}


def figure(page, name):
    return page.inner_text(f"dt:text-is('{name}') + dd")


def tip_at(page, chart, across, down):
    """Shares of the plotted area, which has margins of 68, 52 and 22 pixels."""
    canvas = page.locator(f"#{chart} canvas")
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    page.mouse.move(box["x"] + 68 + across * (box["width"] - 120), box["y"] + down * (box["height"] - 22))
    return page.inner_text("#tip")


def test_the_page_holds_the_figures_that_json_prints(uneven):
    path, printed = uneven
    data = data_in(path)
    assert [replica["samples"] for replica in data["replicas"]] == [10, 9]
    for rank in printed["ranks"]:
        pipeline = data["pipelines"][data["replicas"][rank["rank"] // 4]["pipeline"]]
        stage = pipeline["stages"][rank["rank"] // 2 % 2]
        stage |= dict(zip(AT_PEAK, stage["at_peak"], strict=True))
        assert {name: stage[name] for name in rank if "_bytes" in name} == {
            name: value for name, value in rank.items() if "_bytes" in name
        }
        assert stage["times"] == {part: rank[f"{part}_seconds"] for part in stage["times"]}
        assert sum(stage["traffic"].values()) == pytest.approx(rank["sent_bytes"], abs=1)
        state = rank["param_bytes"] + rank["grad_bytes"] + rank["optimizer_bytes"]
        assert state + sum(stage["at_peak"]) == rank["peak_bytes"]
        assert max(sum(point[1:]) for point in [*stage["memory"], [0, *stage["in_update"]]]) == sum(stage["at_peak"])
        assert sorted(span[4] for span in stage["spans"] if span[2] == "forward") == [0, 1, 2, 3]


def test_the_text_is_the_same_with_a_page_and_the_page_has_its_diffs(tmp_path):
    options = ("dp", "--world-size", 2, "--model", "mlp", "--rank", 1)
    assert dry_run(*options, "--html", tmp_path / "a.html") == dry_run(*options)
    text = dry_run(*options, "--diff", "--html", tmp_path / "a.html")
    passes = data_in(tmp_path / "a.html")["passes"]
    assert [each["name"] for each in passes] == re.findall(r"^# pass (\w+):", text, re.MULTILINE)
    assert all("\n".join(each["lines"]) in text for each in passes)


def test_equal_ranks_are_stored_once(large):
    path, _ = large
    assert [len(pipeline["stages"]) for pipeline in data_in(path)["pipelines"]] == [16]
    assert path.stat().st_size < 2**20


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("missing/report.html", "there is no such folder"),
        (".", "it names a folder"),
        ("new/", "it names a folder"),
        ("mine.yaml/report.html", "Not a directory"),
        ("mine.yaml", "this command reads it"),
        ("x" * 300, "File name too long"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_destination_is_refused_before_the_script_runs(tmp_path, monkeypatch, name, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("seed: 1\n")
    (tmp_path / "train.py").write_text("open('ran', 'w').close()")
    error = dry_run("mine.yaml", "--script", "train.py", "--html", name, status=2)
    assert "--html: cannot write" in error and cause in error
    assert sorted(os.listdir()) == ["mine.yaml", "train.py"]


def test_a_failed_compile_leaves_the_destination_as_it_was(tmp_path):
    (tmp_path / "old.html").write_text("old")
    for name in ("old.html", "new.html"):
        assert "no rank 5" in dry_run("dp", "--model", "mlp", "--rank", 5, "--html", tmp_path / name, status=2)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.html": "old"}


def test_thinning_keeps_every_spike_and_the_end():
    points = [(time, (10, time % 3)) for time in range(10_000)]
    points[1234], points[7777] = (1234, (1, 99)), (7777, (0, 0))
    kept = list(thinned(points, 10_000, 50))
    assert len(kept) <= 150 and kept == sorted(kept) and set(kept) <= set(points)
    assert {points[1234], points[7777], points[-1]} <= set(kept)


def test_the_peaks_parts_follow_from_the_model():
    """Each of 8 layers has 2048 x 2048 weights, and a rank has 16 samples."""
    weights, rows = 4 * 2048 * 2048, 4 * 16 * 2048
    options = ("--world-size", 2, "--model", "mlp", "--rank", 0, "--json")
    (plain,), (sharded,) = (json.loads(dry_run(preset, *options))["ranks"] for preset in ("dp", "sharding3"))
    assert plain["peak_unsharded_bytes"] == 0 and sharded["peak_unsharded_bytes"] >= weights
    for rank in (plain, sharded):
        assert rows <= rank["peak_activation_bytes"] <= 20 * rows


def test_a_new_axis_is_shown_like_the_others(tab, tmp_path):
    script, path = tmp_path / "train.py", tmp_path / "a.html"
    script.write_text(SCRIPT)
    with extra_axis.installed():
        sizes = ("--set", "mesh.xp=2", "--set", "mesh.mp=2", "--world-size", 8)
        dry_run("dp", *sizes, "--html", path, "--script", script, "--", "stack", 1, 4)
    with opened(tab, path) as page:
        page.click(".cell[value='6']")
        assert page.inner_text("#place") == "dp 1 · pp 0 · xp 1 · mp 0"
        assert "xp" in page.inner_text("#axes").split()


def test_choosing_a_rank_shows_its_figures(tab, uneven):
    path, printed = uneven
    with opened(tab, path) as page:
        assert "an estimate for A100 SXM 80GB, not measured" in page.inner_text("#tiles")
        for rank in printed["ranks"][::-3]:
            page.click(f".cell[value='{rank['rank']}']")
            assert page.input_value("#rank") == str(rank["rank"])
            assert figure(page, "Peak memory") == show_bytes(rank["peak_bytes"])
            assert figure(page, "Sent") == show_bytes(rank["sent_bytes"])
            assert show_bytes(rank["peak_bytes"]) in page.inner_text("#memory-about")
        page.click("#traffic .bar:has-text('stage 1, dp 1')")
        assert page.inner_text("#place") == "dp 1 · pp 1 · mp 1"
        page.click("#timeline canvas", position={"x": 300, "y": 10})
        assert page.inner_text("#place") == "dp 1 · pp 0 · mp 1"
        for bad in ("8", "-1", "1.5", ""):
            page.fill("#rank", bad)
            assert page.inner_text(".cell.chosen") == "5"
        assert tip_at(page, "timeline", 0.01, 0.25).startswith("Stage 0: forward\nmicro-batch 0")
        assert tip_at(page, "timeline", 0.01, 0.75).startswith("Stage 1: idle\n")
        assert f"parameters {show_bytes(printed['ranks'][5]['param_bytes'])}" in tip_at(page, "memory", 0.5, 0.5)


def test_a_thousand_ranks(tab, large):
    path, printed = large
    with opened(tab, path) as page:
        assert page.locator(".cell").count() == 1024
        assert page.inner_text("#place") == "dp 2 · pp 5 · mp 4 · host 37"
        assert figure(page, "Peak memory") == show_bytes(printed["ranks"][0]["peak_bytes"])
        page.select_option("#colouring", "host")
        page.fill("#rank", "1023")
        neighbours = page.locator(".cell.neighbour").evaluate_all("cells => cells.map(cell => Number(cell.value))")
        assert neighbours == list(range(1016, 1024))

        whole = tip_at(page, "memory", 0.5, 0.5)
        tip_at(page, "timeline", 0.0, 0.5)
        page.mouse.down()
        tip_at(page, "timeline", 0.02, 0.5)
        page.mouse.up()
        assert tip_at(page, "timeline", 0.9, 0.99).startswith("Stage 15: idle\n")
        assert tip_at(page, "memory", 0.5, 0.5) != whole
        page.click("#zoom-all")
        assert tip_at(page, "memory", 0.5, 0.5) == whole

        assert page.locator(".lines").count() == 0
        lines = next(each["lines"] for each in data_in(path)["passes"] if each["name"] == "differentiate")
        page.click("summary:has-text('differentiate')")
        page.wait_for_selector(".fold")
        assert page.locator(".lines div").count() < len(lines) / 5
        while page.locator(".fold").count():
            page.locator(".fold").first.click()
        assert page.locator(".lines div").all_text_contents() == lines
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_the_visible_memory_adds_up_to_the_peak(tab, tmp_path):
    options = ("--world-size", 4, "--model", "resnet18", "--json", "--html", tmp_path / "a.html")
    rank = json.loads(dry_run("sharding3", *options))["ranks"][0]
    with opened(tab, tmp_path / "a.html") as page:
        peak, *parts = map(read_bytes, page.locator("#peak-parts dd").all_inner_texts())
        assert show_bytes(peak) == show_bytes(rank["peak_bytes"])
        assert sum(parts) == pytest.approx(peak, abs=0.3 * 2**20)
        names = [name.lower() for name in page.locator("#peak-parts .parts dt").all_inner_texts()]
        for legend in ("#memory", "#peaks"):
            assert page.locator(f"{legend} .legend span").all_inner_texts() == names
        page.press("#memory canvas", "ArrowUp")
        total, *lines = page.inner_text("#tip").splitlines()
        assert total.startswith(show_bytes(peak))
        assert lines[::-1] == [f"{name} {figure(page, name.capitalize())}" for name in names]


def test_the_bubble_is_what_the_timeline_calls_so(tab, uneven):
    """The keyboard steps through every span of rank 6, whose replica has fewer samples and ends early."""
    path, printed = uneven
    with opened(tab, path, address="#rank=6") as page:
        page.press("#timeline canvas", "Home")
        tips = [page.inner_text("#tip")]
        while "optimizer" not in tips[-1]:
            page.keyboard.press("ArrowRight")
            tips.append(page.inner_text("#tip"))
            assert tips[-1] != tips[-2]
        lengths = {tip: float(re.search(r"(\S+) ms, from", tip)[1]) for tip in tips}
        assert sum(lengths.values()) == pytest.approx(1e3 * printed["seconds"], rel=0.01)
        bubble = [tip for tip in tips if tip.endswith("part of the bubble")]
        work = [tip for tip in tips if re.match("Stage 1: (forward|backward)", tip)]
        assert [tip for tip in tips if "stage 0" in tip or "idle" in tip] == bubble and len(work) == 8
        assert any("receive from stage 0" in tip for tip in bubble) and "more samples" in tips[-2]
        share = sum(map(lengths.get, bubble)) / sum(map(lengths.get, bubble + work))
        assert share == pytest.approx(printed["ranks"][6]["bubble"], abs=0.005)
        assert f"On stage 1 it is {figure(page, 'Bubble')}" in page.inner_text("#timeline .definition")
        assert "bubble: sending or receiving" in page.inner_text("#timeline .legend")


def test_ties_are_ties_and_legends_span_the_figures(tab, uneven):
    path, printed = uneven
    measures = {
        "peak memory": ("Peak memory", "peak_bytes", show_bytes),
        "traffic": ("Sent by a rank", "sent_bytes", show_bytes),
        "bubble": ("Pipeline bubble", "bubble", "{:.1%}".format),
    }
    with opened(tab, path) as page:
        for colouring, (tile, key, show) in measures.items():
            values = [rank[key] for rank in printed["ranks"]]
            shown, low, high = list(map(show, values)), show(min(values)), show(max(values))
            assert f"most on {shown.count(high)} ranks of " in page.inner_text(f".tile:has-text('{tile}')")
            page.select_option("#colouring", colouring)
            assert page.inner_text("#mesh-legend") == low + high
            colours = page.locator(".cell").evaluate_all("cells => cells.map(cell => cell.style.background)")
            assert len(set(zip(shown, colours))) == len(set(shown))


def test_a_rank_beyond_the_last_is_refused_with_the_range(tab, large):
    with opened(tab, large[0]) as page:
        assert page.inner_text("#rank-range") == "(0 to 1023)"
        for typed, expected in (("1024", 300), ("77", 77), ("5000", 77), ("1023", 1023)):
            page.press("#rank", "Control+a")
            page.keyboard.type(typed)
            assert page.get_attribute(".cell.chosen", "value") == str(expected)
            assert page.input_value("#rank") == typed and page.url.endswith(f"#rank={expected}")
            is_refused = page.inner_text("#rank-range") == "No such rank; give one from 0 to 1023"
            assert is_refused == (typed != str(expected))


def test_every_cut_is_in_sight_and_chunks_are_not_stages(tab, large):
    with opened(tab, large[0]) as page:
        assert "16 stages of 2 chunks, ZBVPP" in page.inner_text("#passes")
        page.click("summary:has(b:text-is('pipeline'))")
        page.wait_for_selector(".cut")
        places = [f"stage {chunk % 16}, chunk {chunk}" for chunk in range(32)]
        assert page.locator(".cut").all_inner_texts() == [f"Start of {place}" for place in places]
        sides = "cuts => cuts.map(cut => [cut.previousSibling.textContent, cut.nextSibling.textContent])"
        for chunk, (before, after) in list(enumerate(page.locator(".cut").evaluate_all(sides)))[1:]:
            assert before.endswith(places[chunk - 1]) and after.endswith(places[chunk])
        page.locator(".fold").first.press("Enter")
        assert page.evaluate("document.activeElement.matches('.lines > div')")
        page.evaluate("for (let fold; (fold = document.querySelector('.fold')); ) fold.click()")
        lines = next(each["lines"] for each in data_in(large[0])["passes"] if each["name"] == "pipeline")
        assert page.locator(".lines div").all_text_contents() == lines


def test_details_open_by_touch_and_stay(tab, uneven):
    with opened(tab, uneven[0], width=390) as page:
        targets = {".cell[value='3']": "Rank 3", ".cell[value='4']": "Rank 4", "#peaks .bar >> nth=0": "2 ranks"}
        targets |= {"#timeline canvas": "Stage ", "#memory canvas": "optimizer state", "#traffic .bar >> nth=0": "mp "}
        for target, words in targets.items():
            page.tap(target)
            assert page.is_visible("#tip") and words in page.inner_text("#tip")
        page.tap("#traffic h2")
        assert page.is_hidden("#tip")


def test_details_open_by_keyboard(tab, uneven):
    with opened(tab, uneven[0]) as page:
        page.focus("#colouring")
        steps = [("Tab", "Rank 0"), ("ArrowDown", "Rank 2"), ("ArrowRight", "Rank 3"), ("ArrowRight", "Rank 6")]
        steps += [("Tab", None), ("Tab", "Stage 1: idle"), ("ArrowUp", "Stage 0: forward"), ("Escape", None)]
        steps += [("Tab", "parameters"), ("Tab", "2 ranks")]
        for key, words in steps:
            page.keyboard.press(key)
            assert page.is_visible("#tip") == bool(words) and (words or "") in page.inner_text("#tip"), key
        assert page.input_value("#rank") == "4"


def test_the_address_keeps_the_rank_and_the_section(tab, uneven):
    with opened(tab, uneven[0], address="#rank=8") as page:
        page.set_viewport_size({"width": 1280, "height": 500})
        assert "No such rank" in page.inner_text("#rank-range") and page.input_value("#rank") == "0"
        page.click(".cell[value='5']")
        page.click("nav a:text('Memory')")
        page.wait_for_url("**#rank=5&section=memory")
        page.reload()
        page.wait_for_selector("summary")
        assert page.input_value("#rank") == "5" and 0 < page.locator("#memory").bounding_box()["y"] < 100
        page.evaluate("document.querySelector('#passes').scrollIntoView()")
        page.wait_for_url(re.compile("#rank=5&section=(passes|peaks)$"))


def test_a_print_has_the_graphics_in_light_colours(tab, uneven):
    with opened(tab, uneven[0], color_scheme="dark") as page:
        pdf = page.pdf()  # without backgrounds, as a browser prints by default
    streams = [zlib.decompressobj().decompress(each) for each in re.findall(rb"stream\n(x.*?)endstream", pdf, re.S)]
    fills = re.findall(rb"([\d.]+) ([\d.]+) ([\d.]+) rg", b"".join(each for each in streams if b" rg" in each))
    colours = Counter(bytes(round(255 * float(part)) for part in fill).hex() for fill in fills)
    assert colours["2450b5"] >= 1  # the fullest rank's cell
    assert colours["62a3f7"] >= 1 + 8  # a legend's key, and the forwards in the timeline
    assert colours["f0954f"] >= 2 + 4 + 1  # activations: two keys, the bars and the memory chart


def test_experts_and_sequences_have_their_axes(tab, tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "moe-tiny", replace(MODELS["moe-tiny"], layers=1))
    sizes = ("--set", "mesh.cp=2", "--world-size", 8, "--seq-len", 16, "--model", "moe-tiny")
    dry_run("ep", *sizes, "--rank", 7, "--html", tmp_path / "a.html")
    with opened(tab, tmp_path / "a.html") as page:
        assert re.search("dp 4 . pp 1 . cp 2 . mp 1 with ep 2", page.inner_text("#facts"))
        assert page.inner_text("#place") == "dp 3 · ep 1 · pp 0 · cp 1 · mp 0"
        labels = [text.split() for text in page.locator(".replica p").all_inner_texts()]
        assert labels == [["dp", str(dp), "ep", str(dp % 2)] for dp in range(4)]
        assert (figure(page, "Sequences"), figure(page, "Experts")) == ("1/2 of each", "1/2 of all")
        axes = [text.partition(": ") for text in page.locator("#axes td:first-child").all_inner_texts()]
        assert {"cp", "ep", "edp", "dp_cp"} <= {axis for axis, _, _ in axes} and all(about for *_, about in axes)
        colours = page.locator("#axes .swatch").evaluate_all("keys => keys.map(key => key.style.background)")
        assert len(set(colours)) == len(axes)
        assert page.inner_text("#tiles").count("on every rank") == 2


def test_on_one_rank_the_users_names_stay_text(tab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / HOSTILE
    folder.mkdir(parents=True)
    strategy, script = folder / "s.yaml", tmp_path / "<img src=x onerror=alert(2)><!--.py"
    strategy.write_text("dp_optimization: {enable: true}")
    script.write_text(SCRIPT)
    dry_run(strategy, "--html", "report.html", "--script", script, "--", HOSTILE, 1, 4)
    with opened(tab, tmp_path / "report.html", width=390) as page:
        assert page.title() == page.inner_text("h1") == f"{script.name} with s.yaml"
        assert HOSTILE in page.inner_text("#notes")
        page.click("summary:has-text('differentiate')")
        assert f"{HOSTILE}.0.0.weight" in page.inner_text(".lines")
        assert page.locator("img").count() == 0
        assert "unknown" in page.inner_text("#tiles") and "Nothing is sent" in page.inner_text("#traffic")
        assert figure(page, "Parameters") == show_bytes(4 * (2 * 16 * 64 + 64 + 16))
