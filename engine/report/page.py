"""The report's one page. It needs no network and runs no script, and the template escapes all but the charts."""

from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from diptych.engine.report.charts import Chart
from diptych.engine.report.verdict import Verdict

TONES = {"better": "#15803d", "worse": "#b91c1c", "collapsed": "#b91c1c", "cannot tell": "#1d4ed8"}

TEMPLATE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ name }}: Diptych report</title>
<style>
body { margin: 0; background: #f4f5f7; color: #1f2937; font: 15px/1.5 system-ui, "Segoe UI", Helvetica, sans-serif }
main { max-width: 1120px; margin: auto; padding: 22px 20px 48px; overflow-wrap: anywhere }
header, p.note, figcaption, dt, th { color: #5b6472 } header b { color: #1f2937 }
h1 { font-size: 22px; line-height: 1.3; margin: 10px 0 4px } h2 { font-size: 18px; margin: 28px 0 8px }
h3 { font-size: 14px; margin: 0 0 4px } ul { margin: 0; padding-left: 18px } p.note { margin: -4px 0 8px }
.card { background: #fff; border: 1px solid #e3e6ea; border-radius: 10px; padding: 14px 18px; margin: 0 }
.wide { overflow-x: auto }
.verdict { border-left: 6px solid {{ tone }}; margin-top: 10px; padding: 18px 24px }
.kind { background: {{ tone }}; color: #fff; border-radius: 99px; padding: 3px 12px; font-size: 12px;
  font-weight: 600; letter-spacing: .05em; text-transform: uppercase }
.grid { display: grid; gap: 12px; grid-template-columns: repeat(auto-fit, minmax(min(320px, 100%), 1fr)) }
.verdict .grid { margin-top: 14px; gap: 12px 28px }
.charts { grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)) }
.facts { display: flex; flex-wrap: wrap; gap: 8px 36px; margin-top: 12px }
dt, figcaption { font-size: 12.5px } dd { margin: 0; font-size: 18px; font-weight: 600 }
svg { width: 100%; height: auto } svg text { font-family: inherit !important }
table { border-collapse: collapse } th { font-size: 12.5px; font-weight: 500; text-align: left }
img { width: 72px; height: 72px; border-radius: 5px; display: block }
.pictures td { padding: 3px; vertical-align: top } .pictures th { padding: 0 3px; white-space: nowrap }
.pictures .first { padding-left: 26px }
.pictures small { display: block; width: 72px; font-size: 11px; white-space: nowrap; overflow: hidden;
  text-overflow: ellipsis; color: #5b6472 } .pictures .miss small { color: #b91c1c }
.miss img { outline: 2px solid #dc2626; outline-offset: -2px }
.matrix td { min-width: 42px; height: 32px; text-align: center; font-size: 12.5px; border: 2px solid #fff;
  white-space: nowrap } .matrix th { padding: 0 8px; text-align: right; white-space: nowrap }
.matrix span { display: inline-block; max-width: 160px; max-height: 130px; overflow: hidden; text-overflow: ellipsis }
.matrix thead th { text-align: center; vertical-align: bottom }
.matrix thead span { writing-mode: vertical-rl; transform: rotate(180deg) }
details { margin-top: 28px } summary { cursor: pointer } details dl { columns: 300px; font-size: 13px }
details div { break-inside: avoid } details dt, details dd { display: inline; font-size: 13px }
</style></head><body><main>
{% macro picture(item, like=none, first=false) %}
<td class="{{ 'first' if first }} {{ 'miss' if like and item.label != like.label }}">
{% if item.image %}
<img src="data:image/jpeg;base64,{{ item.image }}" alt="{{ item.name }}" title="{{ item.name }}">{% endif %}
<small title="{{ item.name }}">{{ item.label or item.name.rpartition('/')[2] }}</small></td>
{% endmacro %}
<header>Diptych report on <b>{{ name }}</b></header>
<section class="card verdict"><span class="kind">{{ verdict.kind }}</span><h1>{{ verdict.headline }}</h1>
<div class="grid">
{% for title, lines in [("What the run shows", verdict.findings), ("What to try next", verdict.advice)] if lines %}
<div><h3>{{ title }}</h3><ul>{% for line in lines %}<li>{{ line }}</li>{% endfor %}</ul></div>
{% endfor %}
</div></section>
<dl class="card facts">
{% for key, value in facts.items() %}<div><dt>{{ key }}</dt><dd>{{ value }}</dd></div>{% endfor %}</dl>

{% if charts %}<h2>Curves</h2><div class="grid charts">
{% for chart in charts %}
<figure class="card"><h3>{{ chart.title }}</h3>{{ chart.svg | safe }}
<figcaption>{{ chart.caption }}</figcaption></figure>
{% endfor %}
</div>{% endif %}

{% if evidence.confusion %}{% set matrix = evidence.confusion %}<h2>Confusion matrix</h2>
<p class="note">Held-out images at step {{ evidence.step }}. Rows are true classes and columns are predictions.
{% if matrix.hidden %}These are the classes with the most errors; {{ matrix.hidden }} more share a column.{% endif %}
</p>
<div class="card wide"><table class="matrix"><thead><tr><td></td>
{% for class in matrix.classes + (["any other"] if matrix.hidden else []) + ["recall"] %}
<th><span title="{{ class }}">{{ class }}</span></th>{% endfor %}</tr></thead>
{% for counts in matrix.counts %}{% set row, total = loop.index0, counts | sum %}
<tr><th><span title="{{ matrix.classes[row] }}">{{ matrix.classes[row] }}</span></th>
{% for count in counts %}{% set share = count / (total or 1) %}
<td style="background: rgba({{ '37,99,235' if loop.index0 == row else '220,38,38' }},{{ (share ** 0.7) | round(2) }});
{{- ' color: #fff' if share > 0.55 }}">{{ count or "" }}</td>{% endfor %}
<td>{{ "%.0f%%" | format(100 * counts[row] / total) if total else "–" }}</td></tr>
{% endfor %}</table></div>{% endif %}

{% if evidence.views %}<h2>Sample views</h2>
<p class="note">Each column is one image, as the model saw it.
What you want recognised should survive in every view.</p>
<div class="card wide"><table class="pictures">{% for view in evidence.views %}<tr>
{% for image in view %}<td><img src="data:image/jpeg;base64,{{ image }}" alt="a training view"></td>{% endfor %}
</tr>{% endfor %}</table></div>{% endif %}

{% if evidence.neighbours %}{% set top = evidence.neighbours[0] %}<h2>Nearest neighbours, before and after</h2>
<p class="note">The images were drawn at random, not picked.
{% if top.query.label %}A red frame marks a neighbour of another class.{% endif %}</p>
<div class="card wide"><table class="pictures"><tr><th>Image</th>
{% if top.before %}<th class="first" colspan="{{ top.before | length }}">Before: the starting weights</th>{% endif %}
{% if top.after %}<th class="first" colspan="{{ top.after | length }}">After: step {{ evidence.step }}</th>{% endif %}
</tr>
{% for row in evidence.neighbours %}<tr>{{ picture(row.query) }}
{% for item in row.before %}{{ picture(item, row.query, loop.first) }}{% endfor %}
{% for item in row.after %}{{ picture(item, row.query, loop.first) }}{% endfor %}
</tr>{% endfor %}</table></div>{% endif %}

{% if settings %}<details class="card"><summary>Settings</summary><dl>
{% for key, value in settings.items() if value is not none %}
<div><dt>{{ key }}</dt> <dd>{{ value }}</dd></div>{% endfor %}
</dl></details>{% endif %}
</main></body></html>
"""


def render_page(
    name: str,
    verdict: Verdict,
    facts: Mapping[str, str],
    charts: Sequence[Chart],
    evidence: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> str:
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(TEMPLATE)
    tone = TONES.get(verdict.kind, "#b45309")
    return template.render(
        name=name, verdict=verdict, tone=tone, facts=facts, charts=charts, evidence=evidence, settings=settings
    )
