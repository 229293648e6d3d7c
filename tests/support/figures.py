"""Reading what a figure shows."""

from matplotlib.text import Text


def drawn(figure):
    """The first axes, once the figure is laid out. No text may be too small, nor a title cut."""
    figure.draw_without_rendering()
    assert min(text.get_size() for text in figure.findobj(Text) if text.get_text()) >= 6
    for title in [*figure.texts, *(axis.title for axis in figure.axes)]:
        box = title.get_window_extent()
        assert not title.get_text() or 0 <= box.x0 < box.x1 <= figure.bbox.x1 + 1
    return figure.axes[0]


def ticks(side):
    return [text.get_text() for text in side.get_ticklabels()]


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def said(figure):
    """All the text of a diagram."""
    return " ".join(text.get_text() for text in drawn(figure).texts)
