// The form: what the reader has typed, and its copy in the URL.
"use strict";

const find = (id) => document.getElementById(id);

// Users' text goes into the page through this or textContent, and so stays text.
function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const LIMIT_UNITS = { ttft: "s", tpot: "ms" };
const SECONDS = { s: 1, ms: 1e-3 };
const DOLLARS = { "": 1, usd: 1, $: 1 };

// A number above zero, with a decimal point or comma in any locale, and perhaps one of `units`.
function readNumber(text, units, usual) {
  const [, sign, digits, typed] = text.trim().toLowerCase().match(/^\$?\s*([-−]?)(\d*[.,]?\d*)\s*([a-z$]*)$/) ?? [];
  const unit = typed || usual;
  if (!/\d/.test(digits ?? "") || !Object.hasOwn(units, unit)) return { fault: "Type one number, such as 3.40 or 3,40." };
  if (/^[1-9]\d{0,2},\d{3}$/.test(digits)) {
    return { fault: `This could be ${digits.replace(",", "")} or ${digits.replace(",", ".")}. Type one of the two.` };
  }
  const value = Number(digits.replace(",", ".")) * units[unit];
  return sign || value === 0 ? { fault: "It must be above 0." } : { value };
}

// It is text, since a browser's number field drops commas, and moves with the wheel and the arrows.
class NumberField {
  constructor(parent, name, title, label) {
    this.input = make("input", { type: "text", inputMode: "decimal", name, ariaLabel: title });
    this.message = make("span", { className: "fault", role: "alert", id: `fault-${find("controls").length}` });
    this.input.setAttribute("aria-describedby", this.message.id);
    parent.append(make("div", { className: "field" }, label, this.input), this.message);
  }

  // Its value, or undefined if it is empty or at fault. `check` may find a further fault.
  read(units, usual, check = () => "") {
    const { value, fault } = this.input.value.trim() ? readNumber(this.input.value, units, usual) : {};
    const message = fault || (value && check(value));
    this.message.textContent = message ? `${message} This entry is not used.` : "";
    this.input.ariaInvalid = Boolean(message);
    return message ? undefined : value;
  }
}

class Controls {
  constructor(data, onEdit) {
    this.form = find("controls");
    this.pickers = this.conditionPickers(data);
    this.limits = METRICS.map((metric) => {
      const title = `${metric.toUpperCase()} (${LIMIT_UNITS[metric]})`;
      return [metric, new NumberField(find("limits"), metric, title, title)];
    });
    this.gpus = [...data.colours.keys()].map((gpu) => {
      const on = make("input", { type: "checkbox", name: `use ${gpu}`, defaultChecked: true });
      return { gpu, on, price: new NumberField(find("gpus"), `price ${gpu}`, `Price of ${gpu}`, make("label", {}, on, gpu)) };
    });
    const then = (action) => () => (action(), onEdit());
    this.form.addEventListener("input", then(() => this.toUrl()));
    this.form.addEventListener("change", then(() => this.toUrl({ isFinished: true })));
    this.form.addEventListener("submit", (event) => event.preventDefault());
    find("undo").addEventListener("click", then(() => this.reset()));
    window.addEventListener("popstate", then(() => this.fromUrl()));
    this.fromUrl();
  }

  // Cases are in the order of all combinations. It opens on the nearest to the middle with an answer.
  conditionPickers({ conditions, cases }) {
    const answered = cases.flatMap((scene, n) => (scene.obstacle ? [] : [n]));
    let rest = cases.length > 6 ? answered[Math.floor(answered.length / 2)] : answered[0];
    const pickers = Object.entries(conditions).toReversed().map(([name, texts]) => {
      const first = rest % texts.length;
      rest = Math.floor(rest / texts.length);
      const picker = make("select", { name: `for ${name}` }, ...texts.map((text, n) => new Option(text, n, n === first, n === first)));
      find("conditions").firstChild.after(make("label", { className: "field" }, name, picker));
      return picker;
    });
    return pickers.toReversed();
  }

  get caseNumber() {
    return this.pickers.reduce((number, picker) => number * picker.length + picker.selectedIndex, 0);
  }

  // The edits. Each empty field shows the value that then holds.
  read(scene, points) {
    const edits = { limits: {}, prices: new Map(), off: new Set() };
    for (const [metric, field] of this.limits) {
      const [most, unit] = [scene.limits[metric], LIMIT_UNITS[metric]];
      const looser = `Nothing was computed beyond ${time(most)}: run the sweep again with a higher ${metric}_limit.`;
      const value = field.read(SECONDS, unit, (typed) => exceeds(typed, most) && looser);
      if (value) edits.limits[metric] = value;
      field.input.placeholder = most ? Number((most / SECONDS[unit]).toPrecision(6)) : "none";
    }
    for (const { gpu, on, price } of this.gpus) {
      const value = price.read(DOLLARS, "");
      if (value) edits.prices.set(gpu, value);
      if (!on.checked) edits.off.add(gpu);
      price.input.placeholder = points.find((p) => p.gpu === gpu)?.price ?? points.find((p) => p.other_gpu === gpu)?.other_price ?? "none";
    }
    return edits;
  }

  get fields() {
    return [...this.form.elements].filter((field) => field.name);
  }

  // Each finished edit is one step for the Back button.
  toUrl({ isFinished = false } = {}) {
    const isEdited = (field) =>
      field.options ? !field.selectedOptions[0].defaultSelected : field.type === "checkbox" ? !field.checked : field.value;
    const pairs = this.fields.filter(isEdited).map((field) => [field.name, field.type === "checkbox" ? "no" : field.value]);
    const edits = `${new URLSearchParams(pairs)}`;
    if (edits !== location.hash.slice(1)) history[this.isTyping ? "replaceState" : "pushState"](null, "", `#${edits}`);
    this.isTyping = !isFinished;
  }

  fromUrl() {
    const stored = new URLSearchParams(location.hash.slice(1));
    this.form.reset();
    this.isTyping = false;
    for (const field of this.fields.filter(({ name }) => stored.has(name))) {
      const value = stored.get(field.name);
      if (field.type === "checkbox") field.checked = false;
      else if (!field.options || [...field.options].some((option) => option.value === value)) field.value = value;
    }
  }

  reset() {
    history.pushState(null, "", "#");
    this.fromUrl();
  }
}
