// The page's sentences. Nothing here touches the page.
"use strict";

function number(value, roundingMode = "halfExpand") {
  if (value === null || value === undefined) return "-";
  const digits = value >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
  return value.toLocaleString("en", { ...digits, roundingMode });
}
const time = (value, rounding) => (!value ? "-" : value < 1 ? `${number(value * 1000, rounding)} ms` : `${number(value, rounding)} s`);
const percent = (share) => `${Math.round(100 * share)}%`;
const some = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const range = (low, high) => (low < high ? ` (${number(low)} to ${number(high)})` : "");
const fullName = (point) => [point.gpu, point.name].filter(Boolean).join(", ");
const gpuCount = (point) => point.decoders * point.decode_gpus + point.prefills * point.prefill_gpus;

function limitsInWords(limits, rounding) {
  return METRICS.filter((metric) => limits[metric])
    .map((metric) => `${metric.toUpperCase()} ${time(limits[metric], rounding)}`)
    .join(" and ");
}

function demand(scene, edits) {
  const limits = limitsInWords({ ...scene.limits, ...edits.limits });
  const statistic = scene.percentile ? `p${scene.percentile}` : "mean";
  return [scene.title && `For ${scene.title}.`, scene.demand, limits && `SLOs on the ${statistic}: ${limits}.`];
}

function editsInWords({ limits, prices, off }) {
  const parts = [
    limitsInWords(limits),
    ...[...prices].map(([gpu, price]) => `${gpu} at ${price} USD per hour`),
    off.size && `without ${[...off].join(", ")}`,
  ].filter(Boolean);
  return parts.length ? `Edited on this page: ${parts.join("; ")}.` : "";
}

const errorOf = (point, scene) => point[`${scene.goal}_error`] ?? point.throughput_error;

// The goal, with its 80% interval.
function amount(point, scene) {
  if (point.goal === null) return "an unknown price";
  const error = 1 + errorOf(point, scene);
  const bySize = [point.fleet_gpus_low, point.fleet_gpus_high].map((gpus) => gpus / point.fleet_gpus);
  const [low, high] = scene.goal === "fleet_cost_per_hour" ? bySize : [1 / error, error];
  return `${number(point.goal)} ${scene.unit}${range(point.goal * low, point.goal * high)}`;
}

// Without a fleet or counts of workers, a prefill pool is a ratio.
const isRatio = (point) => !Number.isInteger(point.prefills);

function headline(point, scene) {
  const { gpu, other_gpu: other } = point;
  let gpus = some(gpuCount(point), `${gpu} GPU`);
  if (other !== gpu) gpus = `${some(point.decoders * point.decode_gpus, `${gpu} GPU`)} and ${number(point.prefills * point.prefill_gpus)} ${other} for prefill`;
  if (isRatio(point)) gpus = `${gpu} GPUs ${other === gpu ? "in disaggregated serving" : `for decode and ${other} for prefill`}`;
  else if (point.fleet_gpus) gpus += range(point.fleet_gpus_low, point.fleet_gpus_high);
  else gpus += point.prefills ? " in disaggregated serving" : " for each replica";
  return `Use ${gpus}, for ${amount(point, scene)}.`;
}

function replicas(point) {
  const pool = (count, role, gpus) => `${some(count, `${role}replica`)} on ${some(gpus, "GPU")}${count > 1 ? " each" : ""}`;
  if (!point.prefills) return pool(point.decoders, "", point.decode_gpus);
  return [pool(point.prefills, "prefill ", point.prefill_gpus), pool(point.decoders, "decode ", point.decode_gpus)].join(isRatio(point) ? " for every " : " and ");
}

function setup(point, scene) {
  const who = scene.percentile ? `For ${scene.percentile}% of requests or more` : "On average";
  const more = point.fleet_gpus ? "" : ", and more of the same as your load needs";
  return (
    `Run ${replicas(point)} with ${point.engine}${more}. ${who}, the first token comes within ` +
    `${time(point.ttft)} and the rest at ${number(1 / point.tpot)} tokens per second.`
  );
}

// `rows` are each GPU's best.
function why(rows, scene, isPlan) {
  const [best, next] = rows;
  const reason = isPlan
    ? "As in the plan, a surer or simpler deployment goes before a slightly cheaper one."
    : `Of the configurations that qualify, it gives ${scene.aim}.`;
  if (!next?.goal || !best.goal) return reason;
  const gap = (next.goal / best.goal) ** scene.sign - 1;
  const tie = Math.abs(gap) < errorOf(best, scene) ? ", which is a tie within the error bars" : "";
  return `${reason} Next comes ${next.gpu}, at ${number(next.goal)} ${scene.unit}${tie}.`;
}

function evidence(point, isPlan) {
  const simulated = point.confirmed ? "A simulation of this deployment met the SLOs." : "No simulation has confirmed this deployment.";
  return isPlan ? `${point.evidence} ${simulated}` : point.evidence;
}

function obstacle(points, scene, { limits, off }) {
  if (!points.length) return ["No configuration runs and meets the SLOs.", scene.obstacle];
  const on = points.filter((point) => isOn(point, off));
  if (!on.length) return ["Every GPU that would do is switched off.", `Switch one on, such as ${points[0].gpu}.`];
  const options = nearestLimits(on, limits).map((nearest) => limitsInWords(nearest, "ceil"));
  return [`No configuration here meets ${limitsInWords(limits)}.`, `The nearest that works is ${options.join(", or ")}.`];
}

// What the page cannot know of the reader's edits.
function reservations(rows, data, scene, { limits, prices }) {
  const isTighter = Object.keys(limits).length > 0;
  const unpriced = rows.filter((row) => row.goal === null).map((row) => row.gpu);
  return [
    ...data.warnings,
    isTighter && scene.isTraced && "The trace was simulated at the original SLOs alone, so a larger fleet of these may do better.",
    isTighter && data.step > 0.03 && `Tighter SLOs were computed in steps of up to ${percent(data.step)}, so a cheaper answer may lie between two.`,
    data.isPlan && (isTighter || prices.size) && "Before you order, run sweep plan with these values.",
    unpriced.length && `Give a price to rank ${unpriced.join(", ")}.`,
  ];
}

function details(point, scene, isPlan) {
  const errors = { tpot: "TPOT", throughput: "throughput", ttft: "TTFT" };
  const bars = Object.entries(errors).map(([name, title]) => `${title} ${percent(point[`${name}_error`])}`);
  return [
    `${headline(point, scene)} ${setup(point, scene)}`,
    `Its load is bound by ${point.bound}. Each replica has ${some(point.concurrency, "request")} in flight. ` +
      `Compute bounds ${percent(point.prefill_compute_share)} of the time spent reading prompts, and ${percent(point.decode_compute_share)} of that spent generating tokens.`,
    point.gain > 0
      ? `What would help most is ${point.helps}: 10% more gives ${number(100 * point.gain)}% more throughput.`
      : "More compute, bandwidth or memory would not raise its throughput.",
    point.tpot_error && `Expected error (80% interval): ${bars.join(", ")}.`,
    evidence(point, isPlan),
    ...point.notes.split("\n"),
  ];
}

// `commands.py` leaves a null character for the batch.
const command = (point) => `# Start ${replicas(point)}.\n${point.command.replaceAll("\0", point.batch)}`;
