import math
from dataclasses import replace
from html.parser import HTMLParser

import matplotlib.pyplot as plt
import pytest
import torch

from fastnan import NanGuard
from tests.runtime.learners import NAN, good_batch, kinked_batch, kinked_loss, learner_on, on, pattern


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.marked = [], "", ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, text):
        self.text += text
        self.marked += text * (self.tags[-1] == "mark")


@pytest.fixture
def guard():
    guard = NanGuard(diagnose=1)
    learner_on([good_batch(), kinked_batch(row=5)] * 2, loss_func=kinked_loss).fit(1, cbs=guard)
    return guard


def test_incident_marks_the_faulty_line(guard):
    page = Page(guard.incidents[0]._repr_html_())
    assert ".sqrt()" in page.marked and "def kinked_loss" in page.text
    assert "float32" in page.text and "row 5" in page.text


def test_guard_lists_incidents_and_shows_each_place_once(guard):
    page = Page(guard._repr_html_())
    assert "2 incidents" in page.text and page.tags.count("mark") == 1
    assert "no incidents" in NanGuard()._repr_html_()


def test_users_text_stays_text(guard):
    hostile = '<img src=x> & "q"'
    incident = guard.incidents[0]
    diagnosis = replace(
        incident.diagnosis, module=hostile, columns=(hostile,), context=(hostile,) * 9, file="<i>.py"
    )
    guard.incidents[0] = replace(incident, diagnosis=diagnosis, components={hostile: 1.0}, notes=(hostile,))
    for page in map(Page, (guard.incidents[0]._repr_html_(), guard._repr_html_())):
        assert not {"img", "i"} & set(page.tags) and page.text.count(hostile) == 13


def test_to_frame(guard):
    frame = guard.to_frame()
    assert frame[["epoch", "batch", "trigger"]].values.tolist() == [[0, 1, "gradient"], [0, 3, "gradient"]]
    assert (frame.op[0], frame.rows[0], frame.line.isna().tolist()) == ("sqrt", (5,), [False, True])
    assert list(NanGuard().to_frame()) == list(frame)


def test_plot_shows_true_values_and_marks(cpu_amp):
    guard, seen = NanGuard("rollback"), []

    def record(learn):
        gradients = torch.cat([parameter.grad.flatten() for parameter in learn.model.parameters()])
        seen.append((learn.loss.item(), gradients.norm().item() / 16))

    ruin = on("after_batch", lambda learn: learn.iter == 3 and learn.model[4].bias.data.fill_(NAN))
    learner_on(pattern(".x....")).to_fp16(init_scale=16.0).fit(
        1, cbs=[guard, on("after_backward", record), ruin]
    )
    for panel, values in zip(guard.plot().figure.axes, zip(*seen, strict=True), strict=True):
        assert list(panel.lines[0].get_xdata()) == [0, 2, 3, 4, 5]
        assert list(panel.lines[0].get_ydata()) == pytest.approx(
            [*values[:3], NAN, values[3]], rel=1e-5, nan_ok=True
        )
        marks = {
            lines.get_label(): [part[0, 0] for part in lines.get_segments()] for lines in panel.collections
        }
        assert marks == {"skipped": [1], "rolled back": [4]}
    assert all(map(math.isfinite, NanGuard().plot().get_ylim()))
    plt.close("all")


def test_show_items_says_why_it_cannot(guard):
    with pytest.raises(ValueError, match="no batch has failed"):
        NanGuard().show_items()
    with pytest.raises(TypeError, match="last_batch"):
        guard.show_items()
