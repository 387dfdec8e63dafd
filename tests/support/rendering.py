"""What the tests in the files named ``test_rendering.py`` share."""

from matplotlib.backends.backend_agg import FigureCanvasAgg

MARKUP = '<img src=x onerror="alert(1)"> & $a_$'


def drawn(figure):
    FigureCanvasAgg(figure).draw()
    return figure


def labels(axes):
    return [text.get_text() for text in axes.texts]
