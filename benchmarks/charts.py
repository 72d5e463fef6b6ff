"""Draws the figures that `benchmarks.evidence` and `benchmarks.set_ups` measured."""

import matplotlib.pyplot as plt
from matplotlib.ticker import StrMethodFormatter

from benchmarks.training_run import FAIR, FEATURE_BY_FEATURE, OLD, OURS

_COLOURS = {OURS: "#0b6fb8", FAIR: "#6b7280", OLD: "#b6bcc6"}
_PARTLY_OURS = "#8fc1e6"
_PHASES = {"generation": _PARTLY_OURS, "update": _COLOURS[OURS], "the rest": _COLOURS[OLD]}
_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "font.size": 10,
    "figure.constrained_layout.use": True,
    "legend.frameon": False,
    "savefig.dpi": 110,
}


def _label(who):
    return "TRL 1.20" if who == FAIR else who


def _bars(axes, title, values, text, labels=None):
    colours = [_COLOURS.get(who, _PARTLY_OURS) for who in values]
    bars = axes.barh(labels or list(map(_label, values)), list(values.values()), color=colours)
    axes.bar_label(bars, [text.format(value) for value in values.values()], padding=3)
    axes.set(title=title, xticks=[], xlim=(0, 1.3 * max(values.values())))
    axes.spines["bottom"].set_visible(False)
    axes.tick_params(length=0)
    axes.invert_yaxis()


@plt.rc_context(_STYLE)
def speed_and_memory(figures, caption, path):
    seconds, megabytes = figures["seconds"], figures["megabytes"]
    speeds = {who: seconds[FAIR] / each for who, each in seconds.items()}
    figure, (speed, memory, features) = plt.subplots(1, 3, figsize=(11, 2.9))
    _bars(speed, "Speed", {who: speeds[who] for who in megabytes}, "{:.1f}×")
    _bars(memory, "Peak memory above idle", megabytes, "{:,.0f} MB")
    steps = {who: speeds[who] for who in (FAIR, *FEATURE_BY_FEATURE, OURS)}
    _bars(features, "Speed, feature by feature", steps, "{:.1f}×", [_label(FAIR), *FEATURE_BY_FEATURE, "+ merging"])
    _save(figure, caption, path)


@plt.rc_context(_STYLE)
def memory_by_context(figures, caption, path):
    figure, axes = plt.subplots(figsize=(7, 3.8))
    lengths = figures["lengths"]
    for who, megabytes in figures["megabytes"].items():
        axes.plot(lengths, megabytes, marker="o", color=_COLOURS[who], label=_label(who))
        end = (lengths[-1], megabytes[-1])
        axes.annotate(f"{end[1]:,.0f} MB", end, xytext=(7, 0), textcoords="offset points", va="center")
    axes.set(title="Peak memory above idle", xlabel="tokens in each row", ylabel="MB", xticks=lengths)
    axes.set(xlim=(0, 1.17 * lengths[-1]), ylim=(0, None))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.legend()
    _save(figure, caption, path)


@plt.rc_context(_STYLE)
def learning_curves(figures, caption, path):
    figure, axes = plt.subplots(figsize=(7, 3.8))
    for who, rewards in figures["rewards"].items():
        # The curves may coincide, so the one behind is the wider.
        look = {"linewidth": 1.2, "color": _COLOURS[who]} if who == OURS else {"linewidth": 4, "color": _COLOURS[OLD]}
        axes.plot(range(1, len(rewards) + 1), rewards, label=_label(who), **look)
    axes.set(title="Learning to count, from one seed", xlabel="optimizer step", ylabel="mean reward", ylim=(0, 1.03))
    axes.legend()
    _save(figure, caption, path)


@plt.rc_context(_STYLE)
def time_of_a_step(figures, caption, path):
    """`figures` has the seconds of each phase, for each set-up and contestant."""
    figure, axes = plt.subplots(figsize=(9, 4))
    for place, (title, contestants) in enumerate(figures.items()):
        whole = sum(contestants[FAIR])
        axes.text(-0.13, 3 * place + 0.5, title, ha="right", va="center", weight="bold")
        for row, (who, seconds) in enumerate(contestants.items(), start=3 * place):
            end = 0
            for (phase, colour), part in zip(_PHASES.items(), seconds, strict=True):
                axes.barh(row, part / whole, 0.9, end, color=colour, label=None if row else phase)
                end += part / whole
            speed = f",  {1 / end:.1f}× as fast" * (who == OURS)
            axes.text(end + 0.01, row, f"{sum(seconds):.1f} s{speed}", va="center", size=9)
            axes.text(-0.01, row, "patched" if who == OURS else _label(who), ha="right", va="center", size=9)
    axes.set(title="Where a step's time goes", xlim=(0, 1.1), ylim=(3 * len(figures) - 1, -1), xticks=[], yticks=[])
    axes.spines[:].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(_PHASES))
    _save(figure, caption, path)


def _save(figure, caption, path):
    figure.supxlabel(caption, fontsize=8, color=_COLOURS[FAIR])
    figure.savefig(path)
    plt.close(figure)
