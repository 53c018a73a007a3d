"""Writes dashboards/turnout.json from panels.py: python -m grafana.build_dashboard"""

from itertools import count, pairwise
from pathlib import Path

from grafana_foundation_sdk.builders import bargauge, prometheus, stat, timeseries
from grafana_foundation_sdk.builders import common as options
from grafana_foundation_sdk.builders import dashboard as board
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as model

from grafana.panels import ROWS, Panel

OUTPUT = Path(__file__).parent / "dashboards" / "turnout.json"
SOURCE = common.DataSourceRef("prometheus", "${datasource}")
GRID_WIDTH = 24


def _latest() -> options.ReduceDataOptions:
    return options.ReduceDataOptions().calcs(["lastNotNull"])


def _switch(words: tuple[str, str]) -> stat.Panel:
    shown = {
        str(value): model.ValueMappingResult(text, color, index=value)
        for value, (text, color) in enumerate(zip(words, ("red", "green"), strict=True))
    }
    return (
        stat.Panel()
        .mappings([model.ValueMap(shown)])
        .reduce_options(_latest())
        .text_mode(common.BigValueTextMode.VALUE_AND_NAME)
        .color_mode(common.BigValueColorMode.BACKGROUND)
        .graph_mode(common.BigValueGraphMode.NONE)
        .orientation(common.VizOrientation.AUTO)
    )


def _bars(unit: str) -> bargauge.Panel:
    bars = (
        bargauge.Panel()
        .color_scheme(board.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("blue"))
        .reduce_options(_latest())
        .orientation(common.VizOrientation.HORIZONTAL)
    )
    return bars.max(1) if unit == "percentunit" else bars


def _graph() -> timeseries.Panel:
    legend = (
        options.VizLegendOptions()
        .show_legend(True)
        .display_mode(common.LegendDisplayMode.LIST)
        .placement(common.LegendPlacement.BOTTOM)
    )
    tooltip = options.VizTooltipOptions().mode(common.TooltipDisplayMode.MULTI)
    return timeseries.Panel().fill_opacity(10).legend(legend).tooltip(tooltip)


def _panel(panel: Panel) -> stat.Panel | bargauge.Panel | timeseries.Panel:
    is_graph = panel.kind == "timeseries"
    built = _graph() if is_graph else _switch(panel.words) if panel.words else _bars(panel.unit)
    built.title(panel.title).description(panel.about).unit(panel.unit).min(0).datasource(SOURCE)
    for letter, (legend, query) in zip("ABCD", panel.queries.items(), strict=False):
        target = prometheus.Dataquery().ref_id(letter).expr(query).legend_format(legend)
        built.with_target(target.range() if is_graph else target.instant())
    return built


def _filter(label: str, metric: str) -> board.QueryVariable:
    return (
        board.QueryVariable(label)
        .datasource(SOURCE)
        .query(f"label_values(turnout_{metric}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(model.VariableOption(text="All", value="$__all"))
    )


def dashboard() -> str:
    whole = (
        board.Dashboard("Turnout")
        .uid("turnout")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .refresh("10s")
        .time("now-1h", "now")
        .with_variable(board.DatasourceVariable("datasource").type("prometheus"))
    )
    for label in ("model", "backend", "client"):
        whole.with_variable(_filter(label, "requests_total"))
    whole.with_variable(_filter("gpu", "gpu_memory_total_bytes"))
    numbers = count(1)
    for position, (question, row) in enumerate(ROWS.items()):
        whole.with_row(board.Row(question).id(next(numbers)))
        edges = (GRID_WIDTH * n // len(row) for n in range(len(row) + 1))
        for panel, (left, right) in zip(row, pairwise(edges), strict=True):
            built = _panel(panel).id(next(numbers)).span(right - left)
            whole.with_panel(built.height(8 if position else 6))
    return JSONEncoder(sort_keys=True, indent=1).encode(whole.build()) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(dashboard())
