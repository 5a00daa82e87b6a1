"""`stats()` in a notebook and as a plot."""

import jax
from matplotlib.figure import Figure

import safeexec


def test_the_plot_shows_every_phase_and_names_stay_text_in_the_table():
    def task(x):
        return 3.125 * x

    task.__name__ = task.__qualname__ = "<b>&"
    with safeexec.pool(1) as ex:
        assert list(ex.map(jax.jit(task), [1.0, 2.0])) == [3.125, 6.25]
    stats = ex.stats()
    _, ax = stats.plot(Figure().subplots())
    seconds = {
        bars.get_label(): sum(p.get_extents().width for p in bars.get_paths()) for bars in ax.collections
    }
    assert [label.get_text() for label in ax.get_yticklabels()] == list(stats.workers)
    assert seconds.keys() == {"waiting", "loading", "tracing", "compiling", "running"}
    assert min(seconds.values()) > 0
    assert abs(seconds["tracing"] + seconds["compiling"] - stats.compile_seconds) < 1e-4
    assert "program &lt;b&gt;&amp;" in stats._repr_html_()
    assert "<b>" not in stats._repr_html_()
