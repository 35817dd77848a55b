// The controls, and what follows them. Users' text goes in through textContent alone.
"use strict";

const find = (id) => document.getElementById(id);
const LIMITS = { ttft: 1, tpot: 1e-3 }; // seconds in each field's unit

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function number(value) {
  if (value === null || value === undefined) return "-";
  return value.toLocaleString("en", value >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });
}
const time = (value) => (!value ? "-" : value < 1 ? `${number(value * 1000)} ms` : `${number(value)} s`);
const inChart = (text) => text.replace(/[&<>%]/g, (letter) => `&#${letter.charCodeAt(0)};`);

class Explorer {
  constructor(data) {
    this.data = data;
    this.gpus = [...new Set([...data.texts.gpu.values, ...data.texts.other_gpu.values])].sort();
    this.pickers = data.conditions.map(({ name, options }) => {
      const picker = make("select", { name }, ...options.map(([value, text]) => make("option", { value }, text)));
      find("conditions").append(make("label", {}, name, picker));
      return picker;
    });
    this.pickers.forEach((picker, n) => (picker.value = data.cases[0].at[n]));
    this.fields = this.gpus.map((gpu) => {
      const on = make("input", { type: "checkbox", checked: true });
      const price = make("input", { type: "number", min: 0, step: "any", ariaLabel: `Price of ${gpu}` });
      find("gpus").append(make("div", {}, make("label", {}, on, gpu), price));
      return { gpu, on, price };
    });
    find("controls").addEventListener("input", () => this.update());
    find("controls").addEventListener("submit", (event) => event.preventDefault());
    find("csv").addEventListener("click", () => this.download());
    this.update();
  }

  read() {
    const typed = (field) => (field.valueAsNumber >= 0 ? field.valueAsNumber : undefined);
    return {
      prices: new Map(this.fields.map(({ gpu, price }) => [gpu, typed(price)])),
      off: new Set(this.fields.filter(({ on }) => !on.checked).map(({ gpu }) => gpu)),
      limits: Object.fromEntries(Object.entries(LIMITS).map(([name, unit]) => [name, typed(find(name)) * unit])),
    };
  }

  update() {
    const at = this.pickers.map((picker) => picker.value).join();
    const index = this.data.cases.findIndex((scene) => scene.at.join() === at);
    const scene = (this.scene = this.data.cases[index] ?? this.data.cases[0]);
    const all = this.data.points[index] ?? [];
    const settings = this.read();
    const points = ranked(all, scene, settings);
    const groups = byGpu(points);
    this.rows = [...groups.values()].map((own) => own[0]);

    for (const { gpu, price } of this.fields) {
      const known = all.find((p) => p.gpu === gpu)?.price ?? all.find((p) => p.other_gpu === gpu)?.other_price;
      price.placeholder = known ?? "none";
    }
    for (const [name, unit] of Object.entries(LIMITS)) {
      find(name).placeholder = scene.limits[name] ? number(scene.limits[name] / unit) : "none";
      find(name).disabled = !(name in this.data.numbers);
    }
    find("demand").textContent = index < 0 ? "" : scene.demand;
    this.recommend(index, settings);
    this.tabulate();
    this.draw(points, groups);
    this.detail(this.rows[0]);
  }

  recommend(index, { limits }) {
    const [best, next] = this.rows;
    const { scene } = this;
    const notes = [];
    for (const name of Object.keys(LIMITS)) {
      const computed = scene.limits[name] ?? Infinity;
      const cure = `Run the grid again with that ${name}_limit.`;
      if (limits[name] > computed * 1.000001) {
        notes.push(`Nothing was computed beyond a ${name.toUpperCase()} of ${time(computed)}, so a looser SLO adds no points. ${cure}`);
      } else if (limits[name] < computed * 0.999999 && scene.searched) {
        notes.push(`Each batch was grown to the original SLOs. Smaller ones that meet this ${name.toUpperCase()} were not all computed, and may do better. ${cure}`);
      }
    }
    const unpriced = this.rows.filter((row) => row.goal === null).map((row) => row.gpu);
    if (unpriced.length) notes.push(`Give a price to rank ${unpriced.join(", ")}.`);
    find("missing").textContent = notes.join(" ");
    let [name, why] = ["No configuration here meets every SLO.", ""];
    if (index < 0) name = "These conditions are not in this page.";
    else if (best?.goal === null) name = "No GPU that meets the SLOs has a price.";
    else if (best) {
      [name, why] = [best.name, `It gives ${scene.aim}: ${number(best.goal)} ${scene.unit}.`];
      // A plan may lead with a deployment that is simpler or surer, and not with the cheapest.
      const gap = next?.goal ? scene.sign * (next.goal / best.goal - 1) : NaN;
      if (gap < 0 || best.plan_rank === 0) why = `The plan leads with it, at ${number(best.goal)} ${scene.unit}.`;
      if (gap >= 0) why += ` Next comes ${next.gpu}, ${Math.round(100 * gap)}% behind`;
      if (gap >= 0) why += gap < best.bars.throughput_error ? ", which is a tie within the error bars." : ".";
    }
    find("recommended").textContent = name;
    find("why").textContent = why;
  }

  columns() {
    const columns = [
      ["goal", this.scene.unit, number, ""],
      ["ttft", "TTFT", time, " [s]"],
      ["tpot", "TPOT", time, " [s]"],
      ["fleet_gpus", "GPUs", number, ""],
      ["throughput_per_gpu", "tokens/s per GPU", number, ""],
    ];
    return columns.filter(([name]) => name === "goal" || name in this.data.numbers);
  }

  tabulate() {
    const columns = this.columns();
    const headings = ["Each GPU's best", ...columns.map(([, title]) => title)].map((title) => make("th", { scope: "col" }, title));
    const rows = this.rows.map((point) => {
      const button = make("button", { type: "button", onclick: () => this.detail(point, true) }, point.name);
      const cells = columns.map(([name, , show]) => make("td", {}, show(point[name])));
      return make("tr", {}, make("th", { scope: "row" }, button), ...cells);
    });
    find("table").replaceChildren(make("thead", {}, make("tr", {}, ...headings)), make("tbody", {}, ...rows));
  }

  download() {
    const columns = this.columns();
    const rows = this.rows.map((point) => [point.name, ...columns.map(([name]) => point[name])]);
    const text = asCsv([["configuration", ...columns.map(([, title, , unit]) => title + unit)], ...rows]);
    const href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
    make("a", { href, download: "configurations.csv" }).click();
  }

  detail(point, asked = false) {
    find("detail").hidden = !point;
    if (!point) return;
    const bars = { tpot: "TPOT", throughput: "throughput", ttft: "TTFT" };
    const errors = Object.entries(bars).map(([name, title]) => `${title} ${Math.round(100 * point.bars[`${name}_error`])}%`);
    find("detail-name").textContent = point.name;
    find("binds").textContent =
      `Its load is bound by ${this.data.bounds[point.limited_by ?? 0]}.` +
      (point.concurrency ? ` Each replica has ${number(point.concurrency)} requests in flight.` : "");
    find("bars").textContent = point.bars.tpot_error
      ? `Expected error (80% interval): ${errors.join(", ")}.`
      : "Its engine profile has no error bars.";
    find("command").textContent = point.command || "# Left out of this page. `sweep explain` prints it for this point.";
    if (asked) find("detail").focus();
  }

  draw(points, groups) {
    const trace = (gpu, own, x, y, mode) => ({
      name: inChart(gpu), mode, x: own.map(x), y: own.map(y), customdata: own,
      text: own.map((p) => `${inChart(p.name).replace(/(.{28,}?), /g, "$1,<br>")}<br>${number(p.goal)} ${this.scene.unit}<br>TPOT ${time(p.tpot)}`),
      hovertemplate: "%{text}<extra></extra>",
      marker: { size: own.length > 40 ? 4 : 7, color: this.data.colours[gpu] }, line: { width: 1.5, color: this.data.colours[gpu] },
    });
    const best = front(points.filter((point) => point.goal !== null));
    const fronts = [...byGpu(best)].map(([gpu, own]) => trace(gpu, own, (p) => p.tpot * 1000, (p) => p.goal, "markers"));
    const curves = [...groups].slice(0, 10).map(([gpu, own]) => {
      const most = front(own.toSorted((a, b) => b.throughput_per_gpu - a.throughput_per_gpu));
      return trace(gpu, most, (p) => 1 / p.tpot, (p) => p.throughput_per_gpu, "lines+markers");
    });
    this.chart("front", fronts, "TPOT (ms)", this.scene.unit);
    this.chart("curves", curves, "tokens/s per user", "tokens/s per GPU");
  }

  chart(id, traces, across, up) {
    const axis = (text, values) => {
      const wide = values.reduce((a, b) => Math.max(a, b), 0) > 12 * values.reduce((a, b) => Math.min(a, b), Infinity);
      return { title: { text }, automargin: true, ...(wide ? { type: "log", dtick: "D2", minorloglabels: "complete" } : { type: "linear", rangemode: "tozero" }) };
    };
    const layout = {
      xaxis: axis(across, traces.flatMap((t) => t.x)), yaxis: axis(up, traces.flatMap((t) => t.y)),
      margin: { t: 10, r: 10, b: 10, l: 10 }, hovermode: "closest", showlegend: true,
      legend: { orientation: "h", y: 1.02, yanchor: "bottom" },
    };
    const fresh = !find(id).on;
    Plotly.react(id, traces, layout, { responsive: true, displayModeBar: false });
    if (fresh) find(id).on("plotly_click", (event) => this.detail(event.points[0].customdata, true));
  }
}

loadPoints(find("points").textContent).then((data) => {
  document.body.classList.add("live");
  window.explorer = new Explorer(data);
});
