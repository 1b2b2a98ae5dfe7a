"""The report as text, JSON, a figure and a page."""

import base64
import html
import io
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import pyplot
from PIL import Image
from torch import nn

from tests.reports.support import diabetes, digits, noisy_logits, passing_on

matplotlib.use("agg")

NAMES = ["<b id=markup>cat</b>", "$5 to $\\frac", "_under", "a & b", "{{ 1 + 1 }}"]


class FirstPixels(nn.Module):
    def forward(self, images):
        return torch.stack([image.flatten()[:5] for image in images]) * 5


def picture_report(images, **arguments):
    y = np.arange(len(images)) % 5
    return passing_on(module=FirstPixels()).report(images, y, **arguments)


def embedded(page, kind):
    found = re.findall(rf'src="data:image/{re.escape(kind)};base64,([^"]*)"', html.unescape(page))
    return [base64.b64decode(one) for one in found]


@pytest.fixture(scope="module")
def report():
    images = np.random.default_rng(0).random((60, 1, 8, 8))
    return picture_report(images, class_names=NAMES, by=["<i>day</i>", "$^$"] * 30)


@pytest.fixture(scope="module")
def page(report, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "résumé of 1.html"
    report.save(path)
    return path


def test_printed_columns_line_up():
    report = passing_on().report(*noisy_logits(50, 3), class_names=["a", "a longer\nname", "猫"])
    classes = str(report).split("\n\n")[2].splitlines()[1:]
    assert len({len(line.replace("猫", "xx")) for line in classes}) == 1
    assert f"{report.per_class['a']['recall'].low:.4f}" in classes[1]


def test_json_is_strict(tmp_path):
    report = passing_on().report(np.eye(3)[:2], [0, 1], by=[1.5, 2.5])
    report.save(tmp_path / "report.json")
    content = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert content == report.to_dict()
    assert content["confusion_matrix"] == [[1, 0, 0], [0, 1, 0], [0, 0, 0]]
    assert content["by_group"]["1.5"]["auc"]["value"] is None
    with pytest.raises(ValueError, match=r"must end in \.html or \.json"):
        report.save(tmp_path / "report.pdf")


def test_names_stay_text_in_the_figure(report):
    figure = report.plot()
    figure.canvas.draw()  # a name read as a formula would raise here
    axes = {one.get_title(): one for one in figure.axes}
    assert [text.get_text() for text in axes["ROC"].get_legend().get_texts()] == NAMES
    assert [text.get_text() for text in axes["accuracy by subgroup"].get_yticklabels()] == [
        "$^$",
        "<i>day</i>",
    ]
    pyplot.close(figure)


def test_regression_plots_its_residuals():
    prediction, y = diabetes()
    figure = passing_on("mse").report(prediction, y).plot()
    points = np.asarray(figure.axes[1].collections[0].get_offsets())
    assert points == pytest.approx(np.c_[prediction, y - prediction])
    pyplot.close(figure)


def test_the_page_is_self_contained_and_names_stay_text(page):
    text = page.read_text(encoding="utf-8")
    assert all(address.startswith("data:") for address in re.findall(r'(?:src|href)="([^"]*)', text))
    assert not re.search("<script|<b id|<i>", text)
    assert all(f"<td>{name}</td>" in html.unescape(text) for name in NAMES)
    charts = [set(ElementTree.fromstring(chart).itertext()) for chart in embedded(text, "svg+xml")]
    assert len(charts) == 6
    assert set(NAMES) <= charts[2]
    assert not pyplot.get_fignums()


@pytest.mark.parametrize("shape", [(1, 8, 9), (3, 8, 9), (8, 9, 3), (8, 8)])
def test_the_pictures_are_those_of_the_worst_rows(shape, monkeypatch):
    images = np.random.default_rng(0).random((70, *shape))
    report = picture_report(images, batch_size=16)
    monkeypatch.setattr(report, "_charts", list)
    pictures = [np.asarray(Image.open(io.BytesIO(one))) for one in embedded(report._repr_html_(), "png")]
    assert len(pictures) == 24
    for picture, row in zip(pictures, report.worst(24), strict=True):
        image = np.moveaxis(images[row.index], 0, -1) if shape[0] < 8 else images[row.index]
        assert picture == pytest.approx(255 * (image.squeeze() - image.min()) / np.ptp(image), abs=0.51)


def test_large_images_of_several_sizes_become_thumbnails(monkeypatch):
    batch = [torch.rand(3, 300, 150), torch.rand(3, 20, 30)], torch.tensor([0, 1])
    report = passing_on(module=FirstPixels()).report([batch])
    monkeypatch.setattr(report, "_charts", list)
    sizes = {Image.open(io.BytesIO(one)).size for one in embedded(report._repr_html_(), "png")}
    assert sizes == {(64, 128), (30, 20)}


def test_a_table_has_no_pictures(monkeypatch):
    report = passing_on().report(*digits())
    monkeypatch.setattr(report, "_charts", list)
    assert f"<td>{report.worst(1)[0].index}</td>" in report._repr_html_()
    assert "<img" not in report._repr_html_()


def test_a_thousand_classes_stay_readable():
    report = passing_on().report(*noisy_logits(1000, 1000, margin=4), by=np.arange(1000) % 2)
    lines = str(report).splitlines()
    assert len(lines) < 50
    assert "... and 980 more" in lines
    figure = report.plot()
    assert max(len(axes.get_yticks()) for axes in figure.axes) == 20
    assert max(len(axes.lines) for axes in figure.axes) == 11
    pyplot.close(figure)


INSPECTION = """<script>onload = () => document.title = JSON.stringify({
    drawn: [...document.images].filter(image => image.naturalWidth > 0).length,
    markup: document.querySelectorAll("#markup, i").length,
    overflows: document.documentElement.scrollWidth > innerWidth,
    cells: [...document.querySelectorAll("td:first-child")].map(cell => cell.textContent),
})</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_opens_in_chromium(page, tmp_path):
    inspected = tmp_path / "inspected.html"
    inspected.write_bytes(page.read_bytes() + INSPECTION.encode())
    command = [shutil.which("chromium"), "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"]
    command += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    command += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command += [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", inspected.as_uri()]
    document = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", document)[1]))
    assert (seen["drawn"], seen["markup"], seen["overflows"]) == (6 + 24, 0, False)
    assert set(NAMES) <= set(seen["cells"])
