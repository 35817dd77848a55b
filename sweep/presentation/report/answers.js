// What the points say at the reader's prices and SLOs. Nothing here touches the page.
"use strict";

async function loadPoints(packed) {
  const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const data = await new Response(stream).json();
  data.points = data.cases.map(() => []);
  data.numbers.case.forEach((own, row) => {
    const point = {};
    for (const [name, values] of Object.entries(data.numbers)) point[name] = values[row];
    for (const [name, text] of Object.entries(data.texts)) point[name] = text.values[text.codes[row]];
    data.points[own].push(point);
  });
  return data;
}

function goalOf(point, scene, prices) {
  if (!scene.priced) return point.own;
  const own = prices.get(point.gpu) ?? point.price;
  const other = prices.get(point.other_gpu) ?? point.other_price;
  if (own === null || (point.other > 0 && other === null)) return null;
  return point.own * own + point.other * other;
}

// The points that meet the SLOs on GPUs that are switched on, best first and unpriced last.
// A plan's own order holds until the reader gives a price or an SLO.
function ranked(points, scene, { prices, limits, off }) {
  const keeps = (point, metric) => !(point[metric] > limits[metric] * (1 + 1e-6));
  const rank = (point) => (point.goal === null ? Infinity : scene.sign * point.goal);
  const edited = [...prices.values(), ...Object.values(limits)].some((value) => value >= 0);
  const planned = (point) => (edited ? 0 : (point.plan_rank ?? Number.MAX_SAFE_INTEGER));
  return points
    .filter((p) => !off.has(p.gpu) && !off.has(p.other_gpu) && keeps(p, "ttft") && keeps(p, "tpot"))
    .map((point) => ({ ...point, goal: goalOf(point, scene, prices) }))
    .sort((a, b) => planned(a) - planned(b) || rank(a) - rank(b) || scene.sign * (a.own - b.own) || a.tpot - b.tpot);
}

// Of points in order from the best, those that are quicker than every better one.
function front(points) {
  let quickest = Infinity;
  return points.filter((point) => point.tpot < quickest && (quickest = point.tpot));
}

function byGpu(points) {
  const groups = new Map();
  for (const point of points) {
    if (!groups.has(point.gpu)) groups.set(point.gpu, []);
    groups.get(point.gpu).push(point);
  }
  return groups;
}

// A spreadsheet must not run a name as a formula.
function asCsv(rows) {
  const cell = (value) => {
    if (typeof value !== "string") return value ?? "";
    return `"${value.replace(/^(?=\s*[=+@-])/, "'").replaceAll('"', '""')}"`;
  };
  return rows.map((row) => row.map(cell).join(",")).join("\r\n") + "\r\n";
}
