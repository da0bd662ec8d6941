"""Benchmark results as an SVG chart: a panel of bars for each workload."""

from collections.abc import Iterator, Sequence
from html import escape

from playhead.cli.bench.measure import Result

_COLOURS = ("#0b6bcb", "#8a94a0", "#d9730d", "#2f9e68", "#9356c4", "#c23b5a")
_PANEL_WIDTH, _LABEL_WIDTH, _BAR_WIDTH = 420, 150, 200
_ROW, _HEADING, _MARGIN = 22, 40, 16
_COLUMNS = 2
_LONGEST_LABEL = 22


def as_svg(results: Sequence[Result], title: str) -> str:
    servers = list(dict.fromkeys(result.server for result in results))
    workloads = list(dict.fromkeys(result.workload for result in results))
    # Servers whose names start with the same word are one engine, and share a colour.
    engines = list(dict.fromkeys(map(_engine, servers)))
    panel_height = _HEADING + _ROW * len(servers)
    width = 2 * _MARGIN + _PANEL_WIDTH * min(_COLUMNS, len(workloads))
    height = 2 * _MARGIN + _ROW + panel_height * -(-len(workloads) // _COLUMNS)

    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13" fill="#1c2128">',
        f"<title>{escape(title)}</title>",
        f'<rect width="{width}" height="{height}" rx="8" fill="#fff"/>',
        f'<text x="{_MARGIN}" y="{_MARGIN + 12}" font-size="15">{escape(title)}</text>',
    ]
    for i, workload in enumerate(workloads):
        x, y = i % _COLUMNS * _PANEL_WIDTH, _ROW + i // _COLUMNS * panel_height
        lines.append(f'<g transform="translate({_MARGIN + x} {_MARGIN + y})">')
        lines += _panel([result for result in results if result.workload == workload], engines)
        lines.append("</g>")
    return "\n".join([*lines, "</svg>\n"])


def _panel(results: Sequence[Result], engines: list[str]) -> Iterator[str]:
    name, counts = escape(results[0].workload), results[0].counts
    heading = f'<tspan font-weight="bold">{name}</tspan>, {counts} tokens/s'
    yield f'<text y="{_HEADING - 10}">{heading}</text>'
    most = max(result.tokens_per_second for result in results)
    for row, result in enumerate(results):
        y, length = _HEADING + row * _ROW, _BAR_WIDTH * result.tokens_per_second / most
        colour = _COLOURS[engines.index(_engine(result.server)) % len(_COLOURS)]
        yield f'<text y="{y + 13}">{escape(result.server[-_LONGEST_LABEL:])}</text>'
        yield f'<rect x="{_LABEL_WIDTH}" y="{y}" width="{length:.1f}" height="17" fill="{colour}"/>'
        end = _LABEL_WIDTH + length + 6
        yield f'<text x="{end:.1f}" y="{y + 13}">{result.tokens_per_second:,.0f}</text>'


def _engine(server: str) -> str:
    return server.partition(" ")[0]
