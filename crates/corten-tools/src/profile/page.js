"use strict";
const byId = (id) => document.getElementById(id);
const { profile, blocks } = JSON.parse(byId("data").textContent);
const steps = profile.steps.map((step, number) => ({ ...step, number }));
const sum = (items, figure) => items.reduce((total, item) => total + figure(item), 0);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const totalMs = sum(steps, (step) => step.ms) || 1e-9;

// Names come from the model's file, so they only ever become text nodes.
function add(parent, tag, attributes = {}, text = "") {
  const isSvg = tag === "svg" || parent instanceof SVGElement;
  const element = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

const short = (value) => String(Number(value.toPrecision(3)));
const percent = (share) => (share === null ? "" : `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`);
function quantity(amount, unit) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(amount, 1)) / 3));
  return `${short(amount / 1000 ** power)} ${["", "k", "M", "G", "T"][power]}${unit}`;
}

// The kinds of kernel that take the most time get a colour each.
const COLOURS = ["#2f6fd0", "#d9662b", "#2c9a6b", "#a351c4", "#c99700", "#d14a78", "#1d9bb5", "#7a8f2a"];
const GREY = "#8a93a1";
const kindTimes = new Map();
for (const step of steps) kindTimes.set(step.kind, (kindTimes.get(step.kind) ?? 0) + step.ms);
const kinds = [...kindTimes.keys()].sort((a, b) => kindTimes.get(b) - kindTimes.get(a)).slice(0, COLOURS.length);
const colour = (step) => COLOURS[kinds.indexOf(step.kind)] ?? GREY;
const mark = (step) => ({ "data-step": step.number, fill: colour(step) });

function linear(end, from, to) {
  const rough = end / 6;
  const unit = [1, 2, 5, 10].map((factor) => factor * 10 ** Math.floor(Math.log10(rough))).find((it) => it >= rough);
  const ticks = Array.from({ length: Math.floor(end / unit) + 1 }, (_, index) => index * unit);
  return { at: (value) => from + ((to - from) * value) / end, ticks, from, to };
}

function logarithmic(values, from, to) {
  const [low, high] = [Math.floor(Math.log10(least(values) / 1.2)), Math.log10(most(values) * 2.5)];
  const ticks = Array.from({ length: Math.floor(high - low) + 1 }, (_, index) => 10 ** (low + index));
  const at = (value) => from + ((to - from) * (Math.log10(value) - low)) / (high - low);
  return { at, ticks, from, to, low: 10 ** low, high: 10 ** high };
}

function axes(svg, x, y, xTitle, yLabel) {
  for (const tick of x.ticks) {
    add(svg, "line", { class: "grid", x1: x.at(tick), x2: x.at(tick), y1: y.from, y2: y.to });
    add(svg, "text", { x: x.at(tick), y: y.from + 16, "text-anchor": "middle" }, short(tick));
  }
  for (const tick of y.ticks) {
    add(svg, "line", { class: "grid", x1: x.from, x2: x.to, y1: y.at(tick), y2: y.at(tick) });
    add(svg, "text", { x: x.from - 6, y: y.at(tick) + 4, "text-anchor": "end" }, yLabel(tick));
  }
  add(svg, "text", { x: (x.from + x.to) / 2, y: y.from + 34, "text-anchor": "middle" }, xTitle);
}

function drawFacts() {
  document.title = byId("title").textContent = `Profile of ${profile.title}`;
  const flops = sum(steps, (step) => step.flops);
  const loading = profile.phases.map((phase) => `${phase.name} ${phase.ms.toFixed(1)}`).join(", ");
  const facts = [
    [`${short(profile.call_ms)} ms`, `a call, median of ${profile.calls}`],
    [`${short(totalMs)} ms`, `in ${steps.length} steps`],
    [quantity((flops / totalMs) * 1e3, "FLOP/s"), `${quantity(flops, "FLOP")} a call`],
    ...profile.inputs.slice(0, 3).map((input) => [`[${input.shape.join(", ")}]`, `${input.name}, ${input.dtype}`]),
    [`${short(sum(profile.phases, (phase) => phase.ms))} ms`, `to load: ${loading}`],
  ];
  for (const [figure, words] of facts) {
    const card = add(byId("facts"), "div");
    add(card, "b", {}, figure);
    card.append(words);
  }
  const named = kinds.map((kind, index) => [kind, kindTimes.get(kind), COLOURS[index]]);
  const rest = kindTimes.size > kinds.length ? [["others", totalMs - sum(named, (it) => it[1]), GREY]] : [];
  for (const [kind, ms, fill] of [...named, ...rest]) {
    const entry = add(byId("legend"), "span");
    add(entry, "span", { class: "swatch", style: `background: ${fill}` });
    entry.append(`${kind} ${percent(ms / totalMs)}`);
  }
}

// A step is as wide as its time, and as tall as its share of the limit.
function drawTimeline() {
  const svg = add(byId("timeline"), "svg", { viewBox: "0 0 1200 190", role: "img", "aria-label": "Timeline" });
  const hasLimits = profile.limits.length > 0;
  const tallest = Math.max(1, most(steps.map((step) => step.share_of_limit ?? 0)));
  const [x, y] = [linear(totalMs, 50, 1185), linear(tallest, 130, 22)];
  axes(svg, x, { ...y, from: 152, ticks: hasLimits ? y.ticks : [] }, "milliseconds", (it) => `${short(100 * it)}%`);
  if (hasLimits) add(svg, "text", { x: 0, y: 11 }, "share of the limit");
  let start = 0;
  for (const step of steps) {
    const box = { ...mark(step), x: x.at(start), width: Math.max(x.at(step.ms) - x.from, 0.6) };
    const top = y.at(step.share_of_limit ?? (hasLimits ? 0 : 1));
    add(svg, "rect", { ...box, y: top, height: y.from - top });
    add(svg, "rect", { ...box, y: 133, height: 19 });
    const words = [`${step.number}: ${step.kind}`, `${step.number}`].find((text) => 7.5 * text.length + 6 < box.width);
    if (words) add(svg, "text", { class: "inside", x: box.x + 4, y: 147 }, words);
    start += step.ms;
  }
}

function drawRoofline() {
  const dots = steps.filter((step) => step.gflops > 0 && step.bytes > 0).sort((a, b) => b.ms - a.ms);
  if (dots.length === 0) return add(byId("roofline"), "p", {}, "No step does any arithmetic.");
  const intensity = (step) => step.flops / step.bytes;
  const roofs = profile.limits.map(({ backend, gflops, bandwidths }) => {
    const rates = bandwidths.map((it) => it.gb_per_s);
    return { backend, peaks: Object.entries(gflops), top: most(Object.values(gflops)), rates: [most(rates), rates.at(-1)] };
  });
  const x = logarithmic([...dots.map(intensity), ...roofs.flatMap((it) => it.rates.map((r) => it.top / r))], 60, 585);
  const y = logarithmic([...dots.map((step) => step.gflops), ...roofs.map((roof) => roof.top)], 340, 24);
  const svg = add(byId("roofline"), "svg", { viewBox: "0 0 600 380", role: "img", "aria-label": "Roofline" });
  axes(svg, x, y, "FLOP per byte", short);
  add(svg, "text", { x: 0, y: 12 }, "GFLOP/s");
  for (const step of dots) {
    const r = 2 + 9 * Math.sqrt(step.ms / dots[0].ms);
    add(svg, "circle", { ...mark(step), cx: x.at(intensity(step)), cy: y.at(step.gflops), r });
  }
  const line = (style, [x1, y1], [x2, y2]) =>
    add(svg, "line", { class: style, x1: x.at(x1), y1: y.at(y1), x2: x.at(x2), y2: y.at(y2) });
  const notes = [];
  for (const { backend, peaks, top, rates } of roofs) {
    for (const [dtype, peak] of peaks) {
      line("roof", [Math.max(x.low, peak / rates[0]), peak], [x.high, peak]);
      notes.push(`― ${backend}: ${quantity(peak * 1e9, "FLOP/s")} in ${dtype}`);
    }
    [...new Set(rates)].forEach((rate, index) => {
      const start = Math.max(x.low, y.low / rate);
      line(index ? "roof dashed" : "roof", [start, start * rate], [top / rate, top]);
      notes.push(`${index ? "╌" : "╱"} ${backend}: ${short(rate)} GB/s ${index ? "for the whole model" : "at best"}`);
    });
  }
  notes.reverse().forEach((note, row) => {
    add(svg, "text", { class: "label", x: x.to - 4, y: y.from - 8 - 16 * row, "text-anchor": "end" }, note);
  });
}

function drawArenas() {
  const arenas = profile.arenas.map((arena, index) => ({ ...arena, blocks: blocks[index] }));
  if (arenas.length === 0) return add(byId("arenas"), "p", {}, "No tensor lies in an arena.");
  for (const backend of new Set(arenas.map((arena) => arena.backend))) {
    const own = arenas.filter((arena) => arena.backend === backend);
    const { bytes, lower_bound: bound } = own.reduce((a, b) => (b.bytes > a.bytes ? b : a));
    const [x, y] = [linear(steps.length, 60, 585), linear(bytes, 340, 24)];
    const svg = add(byId("arenas"), "svg", { viewBox: "0 0 600 380", role: "img", "aria-label": "Arena" });
    axes(svg, { ...x, ticks: x.ticks.filter(Number.isInteger) }, y, "step", (tick) => quantity(tick, "B"));
    for (const block of own.flatMap((arena) => arena.blocks)) {
      const [left, top] = [x.at(block.first), y.at(block.offset + block.bytes)];
      const size = { width: x.at(block.last + 1) - left, height: Math.max(y.at(block.offset) - top, 0.8) };
      const note = `${quantity(block.bytes, "B")}, live through steps ${block.first} to ${block.last}`;
      add(svg, "rect", { ...mark(steps[block.first]), x: left, y: top, ...size, "data-note": note });
    }
    add(svg, "line", { class: "roof dashed", x1: x.from, x2: x.to, y1: y.at(bound), y2: y.at(bound) });
    const words = `${backend}: ${quantity(bytes, "B")}, ${(bytes / bound).toFixed(2)}× its lower bound (dashed)`;
    add(svg, "text", { class: "label", x: x.from, y: 12 }, words);
  }
}

const COLUMNS = [
  ["step", (step) => step.number, String],
  ["ms", (step) => step.ms, (ms) => ms.toFixed(profile.call_ms < 1 ? 4 : 3)],
  ["share", (step) => step.ms / totalMs, percent],
  ["GFLOP/s", (step) => step.gflops, (rate) => (rate ? rate.toFixed(1) : "–")],
  ["GB/s", (step) => step.gb_per_s, (rate) => rate.toFixed(1)],
  ["of limit", (step) => step.share_of_limit, percent],
  ["bound by", (step) => step.bound_by ?? ""],
  ["backend", (step) => step.backend],
  ["kernel", (step) => step.kernel],
  ["from", (step) => step.sources.join(", ")],
];

function drawTable() {
  const [head, body] = [add(byId("steps").tHead, "tr"), byId("steps").tBodies[0]];
  const rows = steps.map((step) => {
    const row = add(body, "tr", { "data-step": step.number });
    for (const [, value, show] of COLUMNS) add(row, "td", show ? { class: "number" } : {}, (show ?? String)(value(step)));
    row.cells[8].prepend(add(row, "span", { class: "swatch", style: `background: ${colour(step)}` }));
    return row;
  });
  for (const [title, value, show] of COLUMNS) {
    const cell = add(head, "th", show ? { class: "number" } : {}, title);
    cell.onclick = () => {
      const falls = cell.ariaSort ? cell.ariaSort === "ascending" : Boolean(show) && title !== "step";
      for (const other of head.cells) other.ariaSort = null;
      cell.ariaSort = falls ? "descending" : "ascending";
      const order = (a, b) => ((value(a) > value(b)) - (value(a) < value(b))) * (falls ? -1 : 1);
      for (const step of [...steps].sort(order)) body.append(rows[step.number]);
    };
  }
  head.cells[1].click();
  byId("filter").oninput = ({ target }) => {
    for (const row of rows) row.hidden = !row.textContent.toLowerCase().includes(target.value.toLowerCase());
  };
}

function linkViews() {
  const tip = byId("tip");
  document.onmousemove = ({ target, clientX, clientY }) => {
    const pointed = target.closest?.("[data-step]");
    const step = steps[pointed?.dataset.step];
    for (const element of document.querySelectorAll(".lit")) element.classList.remove("lit");
    for (const element of document.querySelectorAll(`[data-step="${step?.number}"]`)) element.classList.add("lit");
    tip.hidden = !(pointed instanceof SVGElement);
    if (tip.hidden) return;
    const limit = step.bound_by ? `, ${percent(step.share_of_limit)} of the ${step.bound_by} limit` : "";
    const figures = `${short(step.ms)} ms, ${short(step.gflops)} GFLOP/s, ${short(step.gb_per_s)} GB/s${limit}`;
    const lines = [pointed.dataset.note, `Step ${step.number} on ${step.backend}: ${step.kernel}`, figures];
    tip.textContent = [...lines, ...step.sources.slice(0, 6)].filter(Boolean).join("\n");
    tip.style.left = `${Math.max(0, Math.min(clientX + 14, innerWidth - tip.offsetWidth - 24))}px`;
    tip.style.top = `${Math.max(0, Math.min(clientY + 14, innerHeight - tip.offsetHeight - 8))}px`;
  };
  document.onclick = ({ target }) => {
    if (!(target instanceof SVGElement && target.dataset.step)) return;
    document.querySelector(`tr[data-step="${target.dataset.step}"]`).scrollIntoView({ block: "center" });
    tip.hidden = true;
  };
}

for (const draw of [drawFacts, drawTimeline, drawRoofline, drawArenas, drawTable, linkViews]) draw();
