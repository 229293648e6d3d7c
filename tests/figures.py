"""Reading what a figure shows."""

from matplotlib.text import Text


def drawn(figure):
    """The first axes, once the figure is laid out. No text may be too small for a paper."""
    figure.draw_without_rendering()
    assert min(text.get_size() for text in figure.findobj(Text) if text.get_text()) >= 6
    return figure.axes[0]


def ticks(side):
    return [text.get_text() for text in side.get_ticklabels()]


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]
