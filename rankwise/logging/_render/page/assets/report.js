// The page of one run. A rank is referred to by its position in `data.ranks`.

const MAX_HEAT_ROWS = 64;
const MAX_TABLE_ROWS = 128;
const named = new Set(data.named);
const hasStages = data.ranks[0].stage !== null;
const rankName = (position) => `rank ${data.ranks[position].rank}`;
const rankAndHost = (position) => rankName(position) + (data.ranks[position].host && ` (${data.ranks[position].host})`);
const marked = (label, atFault) => (atFault ? `<b><span style="color:${RED}">${label}</span></b>` : label);
const rowHeight = (rows) => Math.max(12, Math.min(30, 400 / rows));

function intervals({ edges, inSteps }) {
  return edges.slice(1).map((end, at) => {
    const begin = edges[at];
    if (!inSteps) return `${figure(begin, 1)} to ${figure(end, 1)} s`;
    return end - begin > 1 ? `steps ${figure(begin)} to ${figure(end - 1)}` : `step ${figure(begin)}`;
  });
}

// A step's number stands at the middle of its column.
const columnEdges = ({ edges, inSteps }) => edges.map((edge) => edge - (inSteps ? 0.5 : 0));

function timeAxis(series) {
  const edges = columnEdges(series);
  const few = series.inSteps && edges.at(-1) - edges[0] < 12;
  return { title: { text: series.inSteps ? "step" : "seconds" }, range: [edges[0], edges.at(-1)], showgrid: false, ...(few && { dtick: 1 }) };
}

function drawSteps() {
  const { views } = data.steps;
  const edges = columnEdges(data.steps);
  const labels = intervals(data.steps);
  const show = (parts, top) => {
    const entries = Object.entries(parts);
    const totals = labels.map((_, at) => entries.reduce((sum, [, values]) => sum + values[at], 0));
    const areas = entries.map(([name, values]) => ({
      name, x: labels.flatMap((_, at) => [edges[at], edges[at + 1]]), y: values.flatMap((value) => [value, value]),
      stackgroup: "step", mode: "none", fillcolor: colour(name), hoverinfo: "skip",
    }));
    const hover = {
      x: labels.map((_, at) => (edges[at] + edges[at + 1]) / 2), y: totals,
      mode: "markers", marker: { opacity: 0 }, hoverinfo: "text",
      text: labels.map((label, at) => [
        `<b>${label}: ${duration(totals[at])}</b>`,
        ...entries.map(([name, values]) => `<span style="color:${colour(name)}">■</span> ${name} ${duration(values[at])}`).reverse(),
      ].join("<br>")),
    };
    return draw("steps", [...areas, hover], {
      height: 280, hovermode: "closest", hoverdistance: -1,
      xaxis: timeAxis(data.steps),
      yaxis: { title: { text: "ms a step" }, rangemode: "tozero", ...(top && { range: [0, top] }) },
    });
  };
  const choices = views.map(({ position, parts }) =>
    [position !== null ? rankName(position) : data.ranks.length > 1 ? "average rank" : "all steps", () => show(parts)]);
  // A few long stops would flatten all other steps.
  const sorted = labels.map((_, at) => Object.values(views[0].parts).reduce((sum, values) => sum + values[at], 0)).sort((a, b) => a - b);
  const typical = sorted[sorted.length >> 1];
  if (sorted.at(-1) > 4 * typical) choices.push(["zoom to typical steps", () => show(views[0].parts, 2 * typical)]);
  return offer("steps-controls", choices);
}

// Rows of at most `size` ranks. Small groups share a row, and a row never holds part of one beside another.
function heatRows(positions, groupOf) {
  const groups = new Map();
  for (const position of positions) {
    const key = groupOf(position);
    (groups.get(key) ?? groups.set(key, []).get(key)).push(position);
  }
  const size = Math.ceil(positions.length / MAX_HEAT_ROWS);
  const rows = [];
  for (const [group, members] of groups) {
    if (rows.length && rows.at(-1).isWhole && rows.at(-1).members.length + members.length <= size) {
      rows.at(-1).members.push(...members);
      rows.at(-1).groups.push(group);
      continue;
    }
    for (let first = 0; first < members.length; first += size) {
      rows.push({ members: members.slice(first, first + size), groups: [group], isWhole: members.length <= size });
    }
  }
  return rows;
}

// Hosts mostly differ in a few letters, so what they all begin and end with is left out first.
function hostLabels(length) {
  const hosts = [...new Set(data.ranks.map(({ host }) => host))];
  const shared = (lists) => lists.reduce((most, own) => Math.min(most, own.findIndex((part, at) => part !== lists[0][at]) >>> 0), Math.min(...lists.map((own) => own.length)) - 1);
  const parts = hosts.map((host) => host.split(/(?=[-._])/));
  const head = hosts.length > 1 ? shared(parts) : 0;
  const tail = shared(parts.map((own) => own.slice(head).reverse()));
  const from = (first) => parts.map((own) => (first ? "…" : "") + own.slice(first, own.length - tail).join("").replace(/^[-._]/, "") + (tail ? "…" : ""));
  const cores = from(head);
  const cut = (text) => (text.length > length ? `${text.slice(0, length / 3)}…${text.slice((-2 * length) / 3)}` : text);
  const fits = (labels) => labels.every((own) => own.length <= length + 1) && new Set(labels).size === hosts.length;
  const labels = [hosts, from(Math.max(head - 1, 0)), cores, cores.map(cut)].find(fits) ?? cores;
  return new Map(hosts.map((host, at) => [host, labels[at]]));
}

function drawHeat() {
  const hosts = hostLabels(isNarrow() ? 12 : 24);
  const values = data.heat.rows;
  const everyone = Object.keys(values).map(Number);
  const labels = intervals(data.heat);
  const total = new Map(everyone.map((position) => [position, values[position].reduce((a, b) => a + b)]));
  // The scale has a floor, so that a healthy job's jitter stays pale.
  const top = everyone.reduce((most, position) => Math.max(most, total.get(position) / labels.length), 30);

  function show(positions, groupOf) {
    const rows = heatRows(positions, groupOf);
    // The highest of many ranks in each column would be noise, so a row shows one rank throughout.
    const weight = (position) => named.has(position) * 1e9 + values[position].reduce((sum, value) => sum + Math.max(value, 0) ** 2, 0);
    const shown = rows.map(({ members }) => members.reduce((a, b) => (weight(b) > weight(a) ? b : a)));
    const begins = rows.map((row, at) => !at || row.groups[0] !== rows[at - 1].groups.at(-1));
    const isMerged = rows.length < positions.length;
    const ticks = shown.map((position, at) => {
      const group = hosts.get(groupOf(position)) ?? groupOf(position);
      const prefix = begins[at] && group ? `<span style="color:${colour("quiet")}">${escaped(group)}</span>   ` : "";
      return prefix + `${marked(rankName(position), named.has(position))} `;
    });
    byId("heat-caption").replaceChildren(
      isMerged ? `${figure(positions.length)} ranks share ${rows.length} rows. Each row shows its slowest rank; click it to see all of its ranks, or its label for that one. ` : "",
      ...(positions === everyone ? [] : [
        `${figure(positions.length)} of ${figure(everyone.length)} ranks. `,
        element("button", { onclick: () => show(everyone, groupOf) }, "Show all"),
      ]),
    );
    return draw("heat", [{
      type: "heatmap", x: columnEdges(data.heat), z: shown.map((position) => values[position]), zmin: 0, zmax: top,
      colorscale: [[0, colour("cold")], [0.15, colour("warm")], [0.5, colour("hot")], [1, colour("hottest")]], ygap: 1, hoverinfo: "text",
      showscale: !isNarrow(),
      colorbar: { thickness: 10, outlinewidth: 0, ticksuffix: "%", lenmode: "pixels", len: Math.min(160, rows.length * 30 + 20), y: 1, yanchor: "top", ypad: 0, nticks: 4 },
      text: shown.map((position, row) => labels.map((label, at) =>
        `<b>${escaped(rankAndHost(position))}</b>${isMerged ? `, the slowest of ${rows[row].members.length}` : ""}<br>` +
        `${label}: ${Math.abs(values[position][at])}% of the time ${values[position][at] < 0 ? "less" : "more"} than the median rank`)),
    }], {
      height: 80 + rows.length * rowHeight(rows.length),
      xaxis: timeAxis(data.heat),
      yaxis: { range: [rows.length - 0.5, -0.5], tickvals: rows.map((_, at) => at), ticktext: ticks, ticks: "", showgrid: false, tickfont: { size: rows.length > 28 ? 10 : 12 } },
      shapes: rows.flatMap((_, at) => (at && begins[at] && !begins.every(Boolean)
        ? [{ type: "line", xref: "paper", x0: 0, x1: 1, y0: at - 0.5, y1: at - 0.5, line: { color: colour("other"), width: 1 } }] : [])),
    }, (row, isLabel) => (rows[row].members.length > 1 && !isLabel ? show(rows[row].members, groupOf) : showRank(shown[row])));
  }

  const byHost = ["by host", () => show(everyone, (position) => data.ranks[position].host)];
  const byStage = ["by stage", () => show(everyone, (position) => `stage ${data.ranks[position].stage}`)];
  return offer("heat-controls", hasStages ? [byStage, byHost] : [byHost]);
}

const SPANS = {
  overlapped: ["overlapped with computing", colour("overlapped")],
  transfer: ["exposed transfer", colour("transfer")],
  waiting: ["waiting for another rank", colour("communication")],
  untimed: ["not timed", colour("other")],
  failed: ["failed", colour("ink")],
  unfinished: ["unfinished", colour("unfinished")],
  absent: ["at fault, and in no call", RED],
};

function drawTimeline() {
  const { tracks, spans, calls, end, recent, isStuck } = data.timeline;
  const show = ([first, last]) => {
    const [scale, unit] = last - first >= 5000 ? [1000, "seconds"] : [1, "ms"];
    const margin = Math.max(last - first, 0.001) / 100;
    const traces = Object.entries(SPANS).filter(([kind]) => spans[kind]).map(([kind, [name, color]]) => ({
      type: "bar", orientation: "h", name, width: 0.72, hoverinfo: "text",
      marker: { color, line: { color, width: 0.6 } }, // the outline keeps the briefest call visible
      y: spans[kind].map(([track]) => track),
      base: spans[kind].map(([, begin]) => begin / scale),
      x: spans[kind].map(([, , length]) => length / scale),
      hovertext: spans[kind].map(([track, , length, call]) =>
        `<b>${escaped(rankAndHost(tracks[track]))}</b><br>${escaped(calls[call])}<br>${name}: ${duration(length)}`),
      ...(["unfinished", "absent"].includes(kind) && isStuck && {
        text: spans[kind].map(([, , length, call]) => `${escaped(shortened(calls[call], 80))}: ${duration(length)}`),
        textposition: "inside", insidetextanchor: "middle", textangle: 0, textfont: { color: "#fff" },
      }),
    }));
    return draw("timeline", traces, {
      height: 80 + tracks.length * rowHeight(tracks.length), barmode: "overlay", hovermode: "closest",
      xaxis: { title: { text: unit }, range: [(first - margin) / scale, (last + margin) / scale], showgrid: true },
      yaxis: {
        range: [tracks.length - 0.5, -0.5], tickvals: tracks.map((_, at) => at), showgrid: false, tickfont: { size: tracks.length > 28 ? 10 : 12 },
        ticktext: tracks.map((position) => `${marked(rankName(position), named.has(position))} `),
      },
    }, (track) => showRank(tracks[track]));
  };
  return offer("timeline-controls", isStuck
    ? [["to the end", () => show([recent[0], end])], ["before it stopped", () => show(recent)], ["all", () => show([0, end])]]
    : [["last steps", () => show([recent[0], end])], ["all", () => show([0, end])]]);
}

function size(bytes) {
  const unit = Math.max(Math.floor(Math.log2(bytes) / 10), 0);
  return `${Number((bytes / 1024 ** unit).toFixed(2))} ${["B", "KB", "MB", "GB", "TB"][unit]}`;
}

function drawMemory() {
  const show = ({ lines, limit }) => {
    const peak = Math.max(...lines.flatMap(({ bytes }) => bytes));
    const [scale, unit] = peak >= 2 ** 30 ? [2 ** 30, "GB"] : [2 ** 20, "MB"];
    const colours = { "highest peak": "blue", "median peak": "other", "between steps": "backward" };
    const traces = lines.map(({ position, label, seconds, steps, bytes }) => ({
      name: data.ranks.length > 1 ? `${rankName(position)}, ${label}` : label.replace("highest peak", "most in use"),
      x: seconds, y: bytes.map((own) => own / scale), mode: "lines", line: { color: colour(colours[label]), width: 2 }, hoverinfo: "text",
      text: bytes.map((own, at) => `<b>${escaped(rankAndHost(position))}</b><br>step ${figure(steps[at])}: ${size(own)}`),
    })).reverse();
    // A limit far above would flatten the lines.
    if (limit && limit < 4 * peak) {
      const x = [0, Math.max(...lines.map(({ seconds }) => seconds.at(-1)))];
      traces.push({ name: `limit, ${size(limit)}`, x, y: x.map(() => limit / scale), mode: "lines", line: { color: RED, width: 1, dash: "dot" }, hoverinfo: "skip" });
    }
    return draw("memory", traces, {
      height: 220, hovermode: "closest", hoverdistance: -1,
      xaxis: { title: { text: "seconds" }, showgrid: false },
      yaxis: { title: { text: unit }, rangemode: "tozero" },
    });
  };
  return offer("memory-controls", Object.entries(data.memory).map(([place, own]) => [place, () => show(own)]));
}

function drawBandwidth() {
  const colours = ["blue", "input", "optimizer", "communication", "unfinished", "backward", "evaluation", "checkpoint", "other", "ink"];
  const ticks = Array.from({ length: 20 }, (_, power) => 4 ** power);
  const decades = data.bandwidth.flatMap(({ points }) => points.map(([, gbps]) => Math.log10(gbps)));
  return draw("bandwidth", data.bandwidth.map(({ name, points }, at) => ({
    name: escaped(name), meta: shortened(name, 40), x: points.map(([bytes]) => bytes), y: points.map(([, gbps]) => gbps),
    mode: "lines+markers", line: { width: 1, color: colour(colours[at]) }, marker: { size: 8 }, hoverinfo: "text",
    text: points.map(([bytes, gbps]) => `<b>${escaped(name)}</b><br>${size(bytes)}: ${gbps.toPrecision(3)} Gbps`),
  })), {
    height: 280, hovermode: "closest",
    xaxis: { type: "log", title: { text: "message size" }, tickvals: ticks, ticktext: ticks.map(size), tickangle: isNarrow() ? 45 : "auto" },
    yaxis: { type: "log", title: { text: "bus bandwidth, Gbps" }, exponentformat: "power", dtick: 1, range: [Math.floor(Math.min(...decades) - 0.1), Math.ceil(Math.max(...decades) + 0.1)] },
  });
}

function table(headings, rows) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell, at) => element(tag, { className: at ? "" : "label" }, cell)));
  const body = element("tbody", {}, ...rows.map((cells) => row("td", cells)));
  return element("div", { className: "scroll" }, element("table", {}, element("thead", {}, row("th", headings)), body));
}

function phaseTable(own) {
  const { phases, stage } = own;
  const peers = data.ranks.filter((other) => other !== own && other.phases && other.stage === stage);
  const total = Math.max(phases.reduce((a, b) => a + b), 1e-9);
  const columns = peers.length ? 4 : 3;
  return table(["Phase", "", "ms a step", hasStages ? "Median peer in its stage" : "Median peer"].slice(0, columns), data.phases.map((name, at) => {
    const sorted = peers.map((other) => other.phases[at]).sort((a, b) => a - b);
    const median = (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
    const bar = element("span", { className: "bar", style: `width:${(100 * phases[at]) / total}%;background:${colour(name)}` });
    return [name, bar, figure(phases[at], 2), figure(median, 2)].slice(0, columns);
  }));
}

function showRank(position) {
  const own = data.ranks[position];
  const quiet = (text) => element("p", { className: "quiet" }, text);
  const [lines, waits] = own.lines.map((rows) => rows.map(([text, account, share]) => [
    element("span", { className: "source" }, data.texts[text] || "outside the user's code"),
    data.texts[account].replaceAll("_", " "),
    `${figure(share, 1)}%`,
  ]));
  const stacks = own.stacks.flatMap(([label, frames]) => [
    element("h3", {}, `Stack${data.texts[label] && ` (${data.texts[label]})`}, innermost first`),
    element("pre", {}, ...frames.map((frame) => element("span", {}, data.texts[frame]))),
  ]);
  byId("rank-details").replaceChildren(
    element("h2", {}, `Rank ${own.rank}`),
    quiet([own.host, hasStages && `stage ${own.stage}`, data.texts[own.state]].filter(Boolean).join(" · ")),
    element("h3", {}, "Its average step after warmup"),
    own.phases ? phaseTable(own) : quiet("Its log holds no phases."),
    element("h3", {}, "Hottest lines of the whole run"),
    lines.length ? table(["Line", "Account", "Samples"], lines) : quiet("Its log holds no stack samples."),
    ...(waits.length ? [element("h3", {}, "Where the device idles, and where the host waits for it"), table(["Line", "What", "Samples"], waits)] : []),
    ...(stacks.length ? stacks : [
      element("h3", {}, "Stack"),
      quiet("Its log holds no stack. One is kept when a rank stops making calls or ends with an exception."),
    ]),
  );
  byId("rank").showModal();
}

// The table holds only its first rows, but it is sorted and searched over all ranks.
function listRanks() {
  const waits = ["Caused wait ms", "Waited ms", "Transfer ms", "GC ms"];
  const columns = [
    { title: "Rank", isLabel: true, of: (own) => own.rank, show: (rank) => element("button", {}, String(rank)) },
    { title: "Host", isLabel: true, of: (own) => own.host || null },
    { title: "Stage", isLabel: true, of: (own) => own.stage },
    { title: "State", isLabel: true, of: (own) => data.texts[own.state] },
    ...waits.map((title, at) => ({ title, of: (own) => own.waits[at] ?? null, show: (ms) => figure(ms, 2) })),
  ].filter((column) => data.ranks.some((own) => column.of(own) !== null));
  const order = [...named, ...[...data.ranks.keys()].filter((position) => !named.has(position))];
  const cell = (tag, column, content) => element(tag, { className: column.isLabel ? `label ${content.length > 32 && column.title === "State" ? "long" : ""}` : "" }, content);
  const body = element("tbody", {});

  function fill() {
    // A number, with or without the word before it, is a rank. Anything else is a part of a host's name.
    const wanted = byId("rank-filter").value.trim().toLowerCase();
    const number = /^(?:rank\s*)?(\d[\d,]*)$/.exec(wanted)?.[1].replaceAll(",", "");
    const byRank = order.filter((at) => data.ranks[at].rank === Number(number));
    const found = byRank.length ? byRank : order.filter((at) => /^(ra|ran|rank)$/.test(wanted) || data.ranks[at].host.toLowerCase().includes(wanted));
    body.replaceChildren(...found.slice(0, MAX_TABLE_ROWS).map((position) => {
      const row = element("tr", { className: named.has(position) ? "named" : "" }, ...columns.map((column) => {
        const value = column.of(data.ranks[position]);
        return cell("td", column, value === null ? "-" : (column.show ?? String)(value));
      }));
      row.dataset.position = position;
      return row;
    }));
    const shown = body.rows.length;
    byId("rank-count").textContent = shown === order.length ? ""
      : shown ? `${figure(shown)} of ${figure(order.length)} ranks. Sort or search to see others.` : "No rank or host matches.";
  }

  const headings = columns.map((column) => cell("th", column, element("button", {}, column.title)));
  byId("ranks").append(element("thead", {}, element("tr", {}, ...headings)), body);
  sortable(byId("ranks"), (column, compare) => {
    order.sort((a, b) => compare(columns[column].of(data.ranks[a]), columns[column].of(data.ranks[b])));
    fill();
  });
  byId("rank-filter").addEventListener("input", fill);
  fill();
}

document.addEventListener("click", ({ target }) => {
  const link = target.closest("[data-position]");
  if (link) showRank(Number(link.dataset.position));
});
// A click beside the panel lands on the dialog itself.
byId("rank").addEventListener("click", ({ target }) => target === byId("rank") && target.close());
listRanks();
drawAll([data.steps && drawSteps, data.heat && drawHeat, data.memory && drawMemory, data.timeline && drawTimeline, data.bandwidth?.length && drawBandwidth].filter(Boolean));
