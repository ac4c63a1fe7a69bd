import { cut, el, firstLine, moodOf, seconds } from "./parts.js";

const COLOURS = { turn: "#3b6fd9", tool: "#2a9d8f", model: "#8a5cd6", wait: "#e0a030", other: "#9aa3b2", bad: "#d9483b" };
const FONT = { family: "system-ui, sans-serif", size: 12, color: "#1b2028" };

// Plotly reads tags in a label, and %{...} in a hover text.
const plain = (text) => text.replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`).replace(/\s/g, "\u00a0");

// It is drawn once it is in the page, where it can know its width.
function chart(name, traces, layout, onClick) {
  const node = el("div", { className: "chart", role: "img", ariaLabel: name });
  node.draw = async () => {
    const all = { font: FONT, showlegend: false, dragmode: false, ...layout };
    await Plotly.newPlot(node, traces, all, { displayModeBar: false, responsive: true });
    if (onClick) node.on("plotly_click", (event) => onClick(event.points[0].pointIndex));
  };
  return node;
}

export function titleOf(span) {
  if (span.kind === "turn") return `${span.path}.${span.name}`;
  if (span.to) return `${span.kind} ${span.to}.${span.name}`;
  const words = { model: "", tool: "", wait: "wait for", attempt: "attempt of" };
  return `${words[span.kind] ?? span.kind.replace("_", " ")} ${span.name ?? span.path}`.trim();
}

export function waterfall(spans, onClick) {
  const began = Math.min(...spans.map((span) => span.start));
  const whole = Math.max(...spans.map((span) => span.start + (span.duration ?? 0) - began), 1e-4);
  const [unit, size] = whole > 7200 ? ["h", 3600] : whole > 2 ? ["s", 1] : ["ms", 1e-3];
  const hasFailed = (span) => moodOf(span.outcome) === "bad" || (span.error && !span.outcome);
  const colour = (span) => COLOURS[hasFailed(span) ? "bad" : span.kind] ?? COLOURS.other;
  const tokens = (span) => span.input_tokens + span.output_tokens;
  const outcome = (span) => (span.outcome === "returned" ? "" : cut(firstLine(span.error) || (span.outcome ?? ""), 70));
  const caption = (span) => [seconds(span.duration), tokens(span) ? `${tokens(span)} tokens` : "", outcome(span)];
  const captions = spans.map((span) => caption(span).filter(Boolean).join(" · "));
  // In shares of the run's length, of which about 110 letters would fill the width.
  const room = (span) => [(span.duration ?? 0) / whole, 1.3 - (span.start - began + (span.duration ?? 0)) / whole];
  const isInside = (span, row) => 110 * room(span)[0] >= captions[row].length || room(span)[0] > room(span)[1];
  const y = spans.map((_, row) => row);
  const bars = {
    type: "bar", orientation: "h", y, width: 0.7, hoverinfo: "none",
    base: spans.map((span) => (span.start - began) / size),
    x: spans.map((span) => Math.max(span.duration ?? 0, whole / 400) / size),
    marker: { color: spans.map(colour) },
    text: spans.map((span, row) => plain(cut(captions[row], Math.floor(100 * Math.max(...room(span)))))),
    textposition: spans.map((span, row) => (isInside(span, row) ? "inside" : "outside")),
    insidetextanchor: "start", constraintext: "none", textangle: 0, cliponaxis: false,
  };
  const labels = spans.map((span) => ({ indent: 14 * Math.min(span.depth, 8), text: cut(titleOf(span), 40) }));
  const margin = Math.max(...labels.map(({ indent, text }) => indent + 7.5 * text.length)) + 10;
  const annotations = labels.map(({ indent, text }, row) => ({
    text: plain(text), y: row, x: 0, xref: "paper", xanchor: "left", xshift: indent - margin, showarrow: false,
  }));
  return chart("The run as a waterfall", [bars], {
    height: 40 + 24 * spans.length, margin: { l: margin, r: 10, t: 28, b: 4 }, hovermode: "y", annotations,
    xaxis: { side: "top", ticksuffix: ` ${unit}`, range: [0, (1.3 * whole) / size], zeroline: false, fixedrange: true },
    yaxis: { range: [spans.length - 0.5, -0.5], showticklabels: false, showgrid: false, zeroline: false, fixedrange: true },
  }, onClick);
}

export function sankey(flows, tools) {
  const actors = [...new Set(flows.map((flow) => flow.actor))];
  const called = [...new Set(flows.map((flow) => flow.tool))];
  const kindOf = (name) => tools.find((tool) => tool.name === name)?.kind ?? "other";
  const node = {
    label: [...actors, ...called].map((name) => plain(cut(name, 50))), pad: 16, thickness: 14, line: { width: 0 },
    color: [...actors.map(() => COLOURS.turn), ...called.map((name) => COLOURS[kindOf(name)])],
  };
  const link = {
    source: flows.map((flow) => actors.indexOf(flow.actor)),
    target: flows.map((flow) => actors.length + called.indexOf(flow.tool)),
    value: flows.map((flow) => flow.count), color: "#3b6fd92e",
  };
  const trace = { type: "sankey", node, link, arrangement: "fixed", valueformat: ",d", valuesuffix: " calls", textfont: { shadow: "none" } };
  const height = Math.max(220, 40 * Math.max(actors.length, called.length));
  return chart("Calls from agents to tools", [trace], { height, margin: { l: 4, r: 4, t: 8, b: 8 } });
}

export function byKind(failures) {
  const sums = new Map();
  for (const { kind, count } of failures) sums.set(kind, (sums.get(kind) ?? 0) + count);
  const rows = [...sums].sort((one, other) => one[1] - other[1]);
  const bars = {
    type: "bar", orientation: "h", hoverinfo: "none", marker: { color: COLOURS.bad }, textposition: "auto",
    y: rows.map(([kind]) => plain(kind)), x: rows.map(([, sum]) => sum), text: rows.map(([, sum]) => `${sum}`),
  };
  const layout = { height: 20 + 34 * rows.length, margin: { l: 100, r: 10, t: 4, b: 4 }, xaxis: { visible: false } };
  return chart("Failures by kind", [bars], { ...layout, yaxis: { ticksuffix: " ", fixedrange: true } });
}
