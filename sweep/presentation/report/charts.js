// A chart of points, which a pointer or the keyboard can pick from.
"use strict";

const inChart = (text) => text.replace(/[&<>%]/g, (letter) => `&#${letter.charCodeAt(0)};`);

class Chart {
  // `onPick` takes a point, and whether to move to its details.
  constructor(id, colours, onPick) {
    Object.assign(this, { element: find(id), caption: find(`${id}-point`), colours, onPick });
    this.element.addEventListener("keydown", (event) => this.press(event));
  }

  press(event) {
    const move = { ArrowLeft: -1, ArrowRight: 1, Enter: 0 }[event.key];
    if (move === undefined || !this.points.length) return;
    event.preventDefault();
    const at = this.points.findIndex((point) => point.id === this.picked?.id);
    this.onPick(this.points.at((Math.max(at, 0) + move) % this.points.length), !move);
  }

  // `x` and `y` are each a title and a function of a point. `curves` has the points by GPU.
  draw({ curves, x, y, mode, best, picked, describe }) {
    const [[across, xOf], [up, yOf]] = [x, y];
    const trace = (name, points, look) => ({
      name: inChart(name), x: points.map(xOf), y: points.map(yOf), customdata: points, mode: "markers",
      text: points.map((point) => inChart(describe(point)).replace(/(.{28,}?)[,:] /g, "$1<br>")),
      hovertemplate: "%{text}<extra></extra>", ...look,
    });
    const traces = [...curves].map(([gpu, points]) => {
      const color = this.colours.get(gpu);
      return trace(gpu, points, { mode, marker: { size: points.length > 40 ? 4 : 7, color }, line: { width: 1.5, color } });
    });
    const mark = (name, point, symbol, size) => trace(name, [point], { marker: { symbol, size, color: "#1c2330" } });
    if (best) traces.push(mark("recommended", best, "star", 15));
    if (picked && picked.id !== best?.id) traces.push(mark("picked", picked, "circle-open", 14));

    this.picked = picked;
    const shown = [...curves.values(), best ? [best] : []].flat();
    this.points = [...new Map(shown.map((point) => [point.id, point])).values()];
    this.caption.textContent = picked ? describe(picked) : "";
    const layout = {
      xaxis: axis(across, traces.flatMap((each) => each.x)), yaxis: axis(up, traces.flatMap((each) => each.y)),
      margin: { t: 10, r: 10, b: 10, l: 10 }, hovermode: "closest", dragmode: false, showlegend: true,
      legend: { orientation: "h", y: 1.02, yanchor: "bottom" },
    };
    const isNew = !this.element.on;
    Plotly.react(this.element, traces, layout, { responsive: true, displayModeBar: false });
    if (isNew) this.element.on("plotly_click", (event) => this.onPick(event.points[0].customdata, true));
  }
}

// It cannot be zoomed, so a swipe across the chart scrolls the page.
function axis(text, values) {
  const isWide = values.reduce((a, b) => Math.max(a, b), 0) > 12 * values.reduce((a, b) => Math.min(a, b), Infinity);
  const scale = isWide ? { type: "log", dtick: "D2", minorloglabels: "complete" } : { type: "linear", rangemode: "tozero" };
  return { title: { text }, automargin: true, fixedrange: true, ...scale };
}
