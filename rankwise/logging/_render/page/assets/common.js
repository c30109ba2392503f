// What both pages need: elements, charts and sorted tables. Text from a log is never parsed as markup.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const RED = "#b92d22";
const COLOURS = {
  input: "#d55e00", forward: "#2f6db3", backward: "#7fb2e0", optimizer: "#2a9d78", communication: "#f0b23e", other: "#a0a8b3",
  "outside communication": "#7fb2e0", transfer: "#2f6db3", "waiting for other ranks": "#f0b23e", step: "#7fb2e0",
};

// Plotly reads a few HTML tags in its labels.
const escaped = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const shortened = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
const FORMATS = [0, 1, 2, 3].map((digits) => new Intl.NumberFormat("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits }));
const figure = (value, digits = 0) => FORMATS[digits].format(value);
const duration = (ms) => (ms >= 2000 ? `${figure(ms / 1000, 1)} s` : `${figure(ms, ms >= 10 ? 1 : 3)} ms`);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A row of buttons, of which one is pressed. Each choice is [label, action]; the first is taken at once.
function offer(id, choices) {
  const buttons = choices.map(([label]) => element("button", {}, label));
  const choose = (index) => {
    buttons.forEach((button, at) => button.setAttribute("aria-pressed", at === index));
    return choices[index][1]();
  };
  buttons.forEach((button, at) => button.addEventListener("click", () => choose(at)));
  if (choices.length > 1) byId(id).append(...buttons);
  return choose(0);
}

// `onClick` gets the row that was clicked.
async function draw(id, traces, { xaxis, yaxis, ...layout }, onClick) {
  const axis = { automargin: true, zeroline: false, gridcolor: "#edf0f4", separatethousands: true, exponentformat: "none" };
  byId(id).style.height = `${layout.height}px`;
  const chart = await Plotly.newPlot(id, traces, {
    font: { family: "system-ui, sans-serif", size: 12, color: "#1c2430" },
    margin: { l: 60, r: 10, t: 30, b: 40 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    hoverlabel: { bgcolor: "#fff", bordercolor: "#c6cdd6", font: { color: "#1c2430" }, align: "left", namelength: -1 },
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, fixedrange: true, ...yaxis },
    ...layout,
  }, {
    responsive: true,
    displaylogo: false,
    showTips: false,
    modeBarButtons: [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "resetScale2d", "toImage"]],
  });
  if (onClick) chart.on("plotly_click", ({ points }) => onClick(points[0].y));
}

// Figures sort by value, sizes such as "4.0 KB" too. An unknown figure is null, and always comes last.
function sortKey(text) {
  const found = /^([+-]?[\d,]*\.?\d+) ?(?:%|([KMGTPE]?)B)?(?: to .*)?$/.exec(text);
  if (!found) return text === "-" || text === "" ? null : text;
  return Number(found[1].replaceAll(",", "")) * 1024 ** (found[2] ? "KMGTPE".indexOf(found[2]) + 1 : 0);
}

const collator = new Intl.Collator("en", { numeric: true });

// `sort` is called with a column and a comparison of two keys, whenever that column's heading is clicked.
function sortable(table, sort) {
  const headings = [...table.tHead.rows[0].cells];
  headings.forEach((heading, column) => heading.addEventListener("click", () => {
    const was = heading.getAttribute("aria-sort");
    const sign = (was ? was === "descending" : heading.classList.contains("label")) ? 1 : -1;
    headings.forEach((other) => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    sort(column, (a, b) => {
      if (a === null || b === null) return (a === null) - (b === null);
      return sign * (typeof a === "number" && typeof b === "number" ? a - b : collator.compare(a, b));
    });
  }));
}

for (const table of document.querySelectorAll("table.sortable")) {
  sortable(table, (column, order) => {
    const keyed = [...table.tBodies[0].rows].map((row) => [sortKey(row.cells[column].textContent), row]);
    table.tBodies[0].append(...keyed.sort(([a], [b]) => order(a, b)).map(([, row]) => row));
  });
}

// Draws one chart after another, and lets the browser paint in between.
async function drawAll(charts) {
  for (const chart of charts) {
    await new Promise((resolve) => setTimeout(resolve));
    await chart();
  }
  document.body.dataset.ready = "true";
}
