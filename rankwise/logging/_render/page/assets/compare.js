// The page that compares two runs.

const RUN_COLOURS = { before: colour("other"), after: colour("blue") };

function drawSteps() {
  return draw("steps", data.runs.map(({ name, steps, times }) => ({
    name, x: steps, y: times, mode: times.length > 1 ? "lines" : "markers", line: { color: RUN_COLOURS[name], width: 1.5 },
    hoverinfo: "text", text: times.map((ms) => `${name}: ${duration(ms)}`),
  })), {
    height: 280, hovermode: "x",
    xaxis: { title: { text: "steps compared" }, showgrid: false },
    yaxis: { title: { text: "ms a step" }, rangemode: "tozero" },
    shapes: data.runs.map(({ name, mean }) =>
      ({ type: "line", xref: "paper", x0: 0, x1: 1, y0: mean, y1: mean, line: { color: RUN_COLOURS[name], width: 1, dash: "dot" } })),
  });
}

function drawPhases() {
  const parts = data.runs.map((run) => run.parts);
  return draw("phases", [...new Set(parts.flatMap(Object.keys))].map((name) => ({
    type: "bar", orientation: "h", name, y: data.runs.map((run) => `${run.name} `), x: parts.map((own) => own[name] ?? 0),
    marker: { color: colour(name) }, hoverinfo: "text",
    hovertext: parts.map((own) => `${name}: ${duration(own[name] ?? 0)}`),
  })), {
    height: 150, barmode: "stack", hovermode: "closest",
    xaxis: { title: { text: "ms a step" }, showgrid: true },
    yaxis: { autorange: "reversed" },
  });
}

drawAll(data.runs.length ? [drawSteps, drawPhases] : []);
