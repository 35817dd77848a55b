// Everything on the page that follows the reader's edits.
"use strict";

const CHART_REACH = 10; // A chart leaves out what is this many times worse than the best.
const MAX_CURVES = 10;

function write(id, sentences) {
  find(id).textContent = sentences.filter(Boolean).join(" ");
}

function writeParagraphs(id, texts) {
  find(id).replaceChildren(...texts.filter(Boolean).map((text) => make("p", {}, text)));
}

class Explorer {
  constructor(data) {
    this.data = data;
    this.controls = new Controls(data, () => this.update());
    const onPick = (point, opens) => this.pick(point, opens);
    this.charts = { front: new Chart("front", data.colours, onPick), curves: new Chart("curves", data.colours, onPick) };
    find("csv").addEventListener("click", () => this.download());
    find("copy").addEventListener("click", () => this.copy());
    this.update();
  }

  update() {
    const { caseNumber } = this.controls;
    if (this.scene !== this.data.cases[caseNumber]) {
      [this.scene, this.all, this.pickedId] = [this.data.cases[caseNumber], pointsOf(this.data, caseNumber), null];
    }
    this.edits = this.controls.read(this.scene, this.all);
    this.points = ranked(this.all, this.scene, this.edits);
    this.rows = leaders(this.points, this.edits);
    this.recommend();
    this.tabulate();
    this.showPicked();
  }

  recommend() {
    const { data, scene, edits, rows } = this;
    const [best] = rows;
    const [title, cure] = best ? [headline(best, scene), setup(best, scene)] : obstacle(this.all, scene, edits);
    const isRanked = best && best.goal !== null;
    const omitted = data.allCases > data.cases.length;
    write("demand", demand(scene, edits));
    write("recommended", [title]);
    write("setup", [cure]);
    write("why", [isRanked && why(rows, scene, data.isPlan)]);
    write("evidence", best ? [best.throughput_error && "Ranges in brackets are 80% intervals.", evidence(best, data.isPlan)] : []);
    find("evidence").classList.toggle("caution", Boolean(best?.is_extrapolated));
    writeParagraphs("cautions", [...(best?.notes.split("\n") ?? []), ...reservations(rows, data, scene, edits)]);
    write("edits", [
      editsInWords(edits),
      omitted && `This page has ${data.cases.length} of the ${number(data.allCases)} sets of conditions; sweep report --select gives others.`,
    ]);
    find("answers").hidden = !best;
  }

  // Each is a title, a value, how to show that, and its unit in a CSV file.
  columns() {
    const columns = [
      ["GPUs", gpuCount, number, ""],
      [this.scene.unit, (point) => point.goal, number, ""],
      ["TTFT", (point) => point.ttft, time, " [s]"],
      ["TPOT", (point) => point.tpot, time, " [s]"],
      ["tokens/s per GPU", (point) => point.throughput_per_gpu, number, ""],
      ["USD per GPU-hour", (point) => point.price, number, ""],
    ];
    const hasTwo = this.rows.some((point) => point.other_gpu !== point.gpu);
    return hasTwo ? [...columns, ["USD per prefill GPU-hour", (point) => point.other_price, number, ""]] : columns;
  }

  tabulate() {
    const columns = this.columns();
    const headings = ["Each GPU's best", ...columns.map(([title]) => title)].map((title) => make("th", { scope: "col" }, title));
    const rows = this.rows.map((point) => {
      const button = make("button", { type: "button", onclick: () => this.pick(point, true) }, fullName(point));
      const doubt = point.is_extrapolated ? [make("span", { className: "quiet" }, " extrapolated")] : [];
      const cells = columns.map(([, value, show]) => make("td", {}, show(value(point))));
      return make("tr", {}, make("th", { scope: "row" }, button, ...doubt), ...cells);
    });
    find("table").replaceChildren(make("thead", {}, make("tr", {}, ...headings)), make("tbody", {}, ...rows));
  }

  download() {
    const columns = this.columns();
    const rows = this.rows.map((point) => [fullName(point), ...columns.map(([, value]) => value(point))]);
    const text = asCsv([["configuration", ...columns.map(([title, , , unit]) => title + unit)], ...rows]);
    const href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
    make("a", { href, download: "configurations.csv" }).click();
  }

  pick(point, opens) {
    this.pickedId = point.id;
    this.showPicked();
    if (opens) {
      find("detail").focus({ preventScroll: true });
      find("detail").scrollIntoView();
    }
  }

  // The point that the reader picked stays through their edits. Until then it is the recommendation.
  showPicked() {
    const { scene, edits, data } = this;
    const own = this.all.find((point) => point.id === this.pickedId);
    const point = own ? priced(own, scene, edits.prices) : this.rows[0];
    if (!this.rows.length) return;
    const isOut = !meets(point, edits.limits) || !isOn(point, edits.off);
    write("detail-name", [own ? "Your pick:" : "Recommended:", fullName(point), isOut && "(ruled out by your edits)"]);
    writeParagraphs("detail-text", details(point, scene, data.isPlan));
    write("command", [command(point)]);
    write("copy", ["Copy"]);
    this.draw(isOut ? null : point);
  }

  draw(picked) {
    const { scene, points } = this;
    const [best] = this.rows;
    const common = { best, picked, describe: (point) => `${fullName(point)}: ${number(point.goal)} ${scene.unit}, TPOT ${time(point.tpot)}` };
    const near = points.filter((point) => point.goal !== null && (point.goal / best.goal) ** scene.sign <= CHART_REACH);
    this.charts.front.draw({
      ...common, mode: "markers", curves: byGpu(front(near.toSorted((a, b) => scene.sign * (a.goal - b.goal)))),
      x: ["TPOT (ms)", (point) => point.tpot * 1000], y: [scene.unit, (point) => point.goal],
    });
    const mostFirst = (own) => front(own.toSorted((a, b) => b.throughput_per_gpu - a.throughput_per_gpu));
    this.charts.curves.draw({
      ...common, mode: "lines+markers", curves: new Map([...byGpu(points)].slice(0, MAX_CURVES).map(([gpu, own]) => [gpu, mostFirst(own)])),
      x: ["tokens/s per user", (point) => 1 / point.tpot], y: ["tokens/s per GPU", (point) => point.throughput_per_gpu],
    });
  }

  // Where the browser keeps the clipboard from a page, the command is left selected.
  async copy() {
    getSelection().selectAllChildren(find("command"));
    await navigator.clipboard.writeText(find("command").textContent);
    write("copy", ["Copied"]);
  }
}

loadData(find("points").textContent).then((data) => {
  document.body.classList.add("live");
  window.explorer = new Explorer(data);
});
