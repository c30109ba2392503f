// What both pages need: elements, charts and sorted tables. Text from a log is never parsed as markup.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
// The style sheet has every colour, for a light and for a dark screen.
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name.replaceAll(" ", "-")}`) || colour("other");
const RED = colour("red");
// A finger that is drawn over a chart must scroll the page. The chart's toolbar still zooms.
const isTouch = matchMedia("(pointer: coarse)").matches;
const isNarrow = () => innerWidth < 640;

// Plotly reads a few HTML tags in its labels.
const escaped = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const shortened = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
const FORMATS = [0, 1, 2, 3].map((digits) => new Intl.NumberFormat("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits, signDisplay: "negative" }));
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

// A click on an entry hides or shows its trace.
function drawKey(id, traces) {
  byId(`${id}-key`)?.replaceChildren(...traces.flatMap((trace, at) => {
    if (!trace.name) return [];
    const swatch = element("i", {});
    swatch.style.background = trace.fillcolor ?? trace.line?.color ?? trace.marker.color;
    const button = element("button", { ariaPressed: "true" }, swatch, trace.meta ?? trace.name);
    button.addEventListener("click", () => {
      button.ariaPressed = button.ariaPressed !== "true";
      Plotly.restyle(id, { visible: button.ariaPressed === "true" }, [at]);
    });
    return [button];
  }));
}

// `onClick` gets the row that was clicked, and whether the click was on its label.
async function draw(id, traces, { xaxis, yaxis, ...layout }, onClick) {
  const axis = { automargin: true, zeroline: false, gridcolor: colour("line"), separatethousands: true, exponentformat: "none" };
  byId(id).style.height = `${layout.height}px`;
  drawKey(id, traces);
  const chart = await Plotly.newPlot(id, traces, {
    font: { family: "system-ui, sans-serif", size: 12, color: colour("ink") },
    paper_bgcolor: colour("paper"),
    plot_bgcolor: colour("paper"),
    margin: { l: isNarrow() ? 40 : 60, r: 10, t: 26, b: 40 },
    showlegend: false,
    dragmode: isTouch ? false : "zoom",
    modebar: { bgcolor: colour("paper"), color: colour("quiet"), activecolor: colour("ink") },
    hoverlabel: { bgcolor: colour("paper"), bordercolor: colour("border"), font: { color: colour("ink") }, align: "left", namelength: -1 },
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, fixedrange: true, ...yaxis },
    ...layout,
  }, {
    responsive: true,
    displaylogo: false,
    showTips: false,
    displayModeBar: isTouch || "hover",
    modeBarButtons: [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "resetScale2d", "toImage"].slice(Number(isTouch))],
  });
  if (!onClick) return;
  chart.classList.add("has-rows");
  chart.on("plotly_click", ({ points }) => onClick(points[0].y, false));
  chart.onclick = ({ target }) => {
    const label = target.closest(".ytick");
    if (label) onClick(label.__data__.x, true);
  };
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

// The charts hold their colours, so they must be drawn again when the screen turns dark or light.
matchMedia("screen and (prefers-color-scheme: dark)").addEventListener("change", () => matchMedia("screen").matches && location.reload());

// Draws one chart after another, and lets the browser paint in between.
async function drawAll(charts) {
  for (const chart of charts) {
    await new Promise((resolve) => setTimeout(resolve));
    await chart();
  }
  document.body.dataset.ready = "true";
}
