"""The comparison as an SVG: one panel of bars for each figure."""

from xml.sax.saxutils import escape

_PANEL, _LABEL, _BAR, _ROW = 400, 170, 150, 22
# A longer bar is cut off, or one proxy would flatten all the others.
_LONGEST_RATIO = 3


def chart(panels, baseline):
    """`panels` maps a title to each proxy's value. Bars are in proportion to `baseline`'s."""
    height = _ROW * (max(map(len, panels.values())) + 2)
    shapes = []
    for number, (title, values) in enumerate(panels.items()):
        left, top = 12 + number % 2 * _PANEL, 24 + number // 2 * height
        shapes.append(f'<text x="{left}" y="{top}" font-weight="bold">{escape(title)}</text>')
        for row, (name, value) in enumerate(values.items(), 1):
            ratio, y = value / values[baseline], top + row * _ROW
            width = _BAR * min(max(ratio, 0), _LONGEST_RATIO) / _LONGEST_RATIO
            color = "#2360d8" if name.startswith("Turnout") else "#9ca5b5"
            label = f"{'… ' if ratio > _LONGEST_RATIO else ''}{ratio:.2f}×"
            bar = f'x="{left + _LABEL}" y="{y - 12}" width="{width:.0f}" height="15"'
            shapes += [
                f'<text x="{left}" y="{y}">{escape(name)}</text>',
                f'<rect {bar} fill="{color}"/>',
                f'<text x="{left + _LABEL + width + 5:.0f}" y="{y}">{label}</text>',
            ]
    size = f'width="{2 * _PANEL + 24}" height="{(len(panels) + 1) // 2 * height}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"])
