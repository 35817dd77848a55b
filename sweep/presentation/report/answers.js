// What the points say at the reader's prices and SLOs. Nothing here touches the page.
"use strict";

const METRICS = ["ttft", "tpot"];

// `data.py` describes how a column is stored.
function decoded({ changes, values }, logs) {
  let code = 0;
  const fromLog = () => (code ? Math.exp((code - logs.offset) * logs.step) : null);
  return changes.map((change) => {
    code += change;
    return values ? values[code] : fromLog();
  });
}

async function loadData(packed) {
  const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const data = await new Response(stream).json();
  for (const [name, column] of Object.entries(data.columns)) data.columns[name] = decoded(column, data.logs);
  data.colours = new Map(data.colours);
  return data;
}

function pointsOf(data, caseNumber) {
  const columns = Object.entries(data.columns);
  const point = (id) => Object.fromEntries([["id", id], ...columns.map(([name, values]) => [name, values[id]])]);
  return data.columns.case.flatMap((own, id) => (own === caseNumber ? [point(id)] : []));
}

// The point with the reader's prices, its goal at those, and the score by which it ranks.
function priced(point, scene, prices) {
  const price = prices.get(point.gpu) ?? point.price;
  const otherPrice = prices.get(point.other_gpu) ?? point.other_price;
  const isKnown = price !== null && (point.other_gpu === point.gpu || otherPrice !== null);
  let goal = point.own;
  if (scene.priced) goal = isKnown ? point.own * price + point.other * otherPrice : null;
  // To five digits, so that equal costs which were summed in other ways are equal.
  const scored = (value) => Math.round(1e5 * Math.log(value ** scene.sign * point.handicap));
  return { ...point, price, other_price: otherPrice, goal, score: goal === null ? Infinity : scored(goal), unpricedScore: scored(point.own) };
}

const exceeds = (seconds, limit) => seconds > limit * (1 + 1e-6);
const meets = (point, limits) => METRICS.every((metric) => !exceeds(point[metric], limits[metric]));
const isOn = (point, off) => !off.has(point.gpu) && !off.has(point.other_gpu);

// The points that the edits allow, best first and unpriced last. Of equals, a point as it was
// computed goes before a rung of the ladder, and then the faster first.
function ranked(points, scene, { prices, limits, off }) {
  const byScore = (a, b) => (a.goal === null && b.goal === null ? a.unpricedScore - b.unpricedScore : a.score - b.score);
  return points
    .filter((point) => isOn(point, off) && meets(point, limits))
    .map((point) => priced(point, scene, prices))
    .sort((a, b) => byScore(a, b) || a.is_rung - b.is_rung || a.tpot - b.tpot || a.ttft - b.ttft);
}

// Each GPU's best of some ranked points. The ladder counts only once an SLO is tighter.
function leaders(points, { limits }) {
  const isTighter = Object.keys(limits).length > 0;
  return [...byGpu(points.filter((point) => isTighter || !point.is_rung)).values()].map((own) => own[0]);
}

// For SLOs that no point meets: each change of one that would do, or else one change of both.
function nearestLimits(points, limits) {
  const least = (some, measure) => some.reduce((a, b) => (measure(b) < measure(a) ? b : a));
  const alone = METRICS.flatMap((metric) => {
    const others = points.filter((point) => meets(point, { ...limits, [metric]: undefined }));
    return others.length ? [{ [metric]: least(others, (point) => point[metric])[metric] }] : [];
  });
  if (alone.length) return alone;
  const { ttft, tpot } = least(points, (point) => Math.max(point.ttft / limits.ttft, point.tpot / limits.tpot));
  return [{ ttft, tpot }];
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
