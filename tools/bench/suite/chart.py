"""The chart of docs/performance.md."""

from __future__ import annotations

from pathlib import Path

from .figures import Figure

TITLES = {
    "gpt2-block": "One GPT-2 block",
    "small-many": "512 small matrices",
    "fsdp": "Four GPT-2 blocks under FSDP, one core to a process",
}
OURS_COLOUR = "#1f6feb"
PEER_COLOUR = "#aab2bd"
# A bar this many times the shortest is cut, so that it does not flatten the others.
LONGEST = 8


def draw(rows: dict[str, list[Figure]], path: Path) -> None:
    """Draws the step times of whichever rows of `TITLES` were measured."""
    import matplotlib as mpl
    from matplotlib.figure import Figure as Canvas

    panels = {
        title: sorted(
            (each for each in rows[row] if each.unit == "ms"), key=lambda each: each.value
        )
        for row, title in TITLES.items()
        if row in rows
    }
    if not panels:
        raise SystemExit(f"the chart needs one of the rows {', '.join(TITLES)}")
    heights = [len(bars) for bars in panels.values()]
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}):
        canvas = Canvas(
            figsize=(7.5, 0.24 * sum(heights) + 0.45 * len(panels) + 0.3), layout="constrained"
        )
        canvas.suptitle("Time of a whole optimizer step (shorter is better)", weight="bold")
        grid = canvas.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, (title, bars) in zip(grid[:, 0], panels.items(), strict=True):
            limit = min(LONGEST * bars[0].value, bars[-1].value)
            drawn = axes.barh(
                [bar.name for bar in bars],
                [min(bar.value, limit) for bar in bars],
                color=[
                    OURS_COLOUR if "meshmuon" in bar.name.lower() else PEER_COLOUR for bar in bars
                ],
            )
            labels = [f"{bar.value:,.0f} ms" + " (bar cut)" * (bar.value > limit) for bar in bars]
            axes.bar_label(drawn, labels, padding=3)
            axes.set_title(title, loc="left")
            axes.set(xlim=(0, 1.35 * limit), xticks=[])
            axes.invert_yaxis()
            axes.tick_params(length=0)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        canvas.savefig(
            path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None
        )
