// Everything that a request or a model says is put on the page as text, never as markup.
const MOST_CANDIDATES = 100;
const MOST_ENTRIES = 100;
const byId = (id) => document.getElementById(id);
const editor = byId("request");

let model = null;
let shown = null; // The request and reply on the page
let latest = 0;
const earlier = [];

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// JavaScript would round an id past 2^53 to another id. As text, it is the same id.
function parse(text) {
  return JSON.parse(text, (_, value, context) => {
    if (!Number.isInteger(value) || Number.isSafeInteger(value)) return value;
    if (!context) throw new Error("This browser rounds very large numbers: put such ids in quotes.");
    return /^-?\d+$/.test(context.source) ? context.source : value;
  });
}

function spell(value, indent = "") {
  const inner = `${indent}  `;
  if (Array.isArray(value)) {
    const ofObjects = value.some((each) => each?.constructor === Object);
    const parts = value.map((each) => JSON.stringify(each));
    return ofObjects ? `[\n${inner}${parts.join(`,\n${inner}`)}\n${indent}]` : `[${parts.join(", ")}]`;
  }
  if (value === null || typeof value !== "object" || !Object.keys(value).length) return JSON.stringify(value);
  const lines = Object.entries(value).map(([key, each]) => `${inner}${JSON.stringify(key)}: ${spell(each, inner)}`);
  return `{\n${lines.join(",\n")}\n${indent}}`;
}

async function call(path, body) {
  const key = byId("key").value.trim();
  const response = await fetch(path, { method: body === undefined ? "GET" : "POST", body, headers: key ? { "X-API-Key": key } : {} });
  byId("access").hidden = response.status !== 401;
  const reply = parse(await response.text());
  if (!response.ok) throw new Error(reply.error.message);
  return reply;
}

function report(error) {
  byId("error").hidden = !error;
  byId("error").textContent = error?.message ?? "";
  byId("results").classList.toggle("stale", Boolean(error));
}

// Among several models: the first that the request names, or else the first in service.
async function loadModel(named) {
  const { several, models } = await call("models");
  const name = several && ([named].flat()[0] ?? (models.find((each) => !each.problem) ?? models[0]).name);
  model = await call(name ? `model?model=${encodeURIComponent(name)}` : "model");
  const others = several ? ` This server's models: ${models.map((each) => each.name).join(", ")}.` : "";
  byId("model").textContent = `Model ${name ? `${name}, ` : ""}${model.model_version}: ${model.description}${others && `.${others}`}`;
}

async function score(text, { remember = true } = {}) {
  const turn = ++latest;
  editor.value = text;
  try {
    const reply = await call("explain", text);
    const named = parse(text).model;
    const first = reply.models?.[named[0]] ?? reply;
    reply.attention = first.attention;
    if (first.model_version !== model.model_version) await loadModel(named);
    if (turn !== latest) return;
    const before = shown;
    shown = { text, request: parse(text), reply };
    if (remember && before && before.text !== text) earlier.push(before.text);
    byId("undo").disabled = !earlier.length;
    byId("results").replaceChildren(...results(shown, before));
    report(null);
  } catch (error) {
    if (turn === latest) report(error);
  }
}

function candidateNames({ request, reply }) {
  const { attention, catalogue, inputs, user } = model.features;
  const valueOf = (name, at) => (Array.isArray(request.candidates) ? request.candidates[at][name] : request.candidates[name]?.[at]);
  const telling = [catalogue?.key, ...attention.flatMap((unit) => unit.query)].filter(Boolean);
  const names = [...new Set(telling.length ? telling : inputs.map((each) => each.name).filter((name) => !user.includes(name)).slice(0, 2))];
  return reply.scores.map((_, at) => {
    const values = names.map((name) => valueOf(name, at)).filter((each) => each !== undefined);
    return values.length ? values.map(String).join(" · ") : `candidate ${at}`;
  });
}

function table(className, heads, rows) {
  const head = element("thead", {}, element("tr", {}, ...heads.map((each) => element("th", { scope: "col" }, each))));
  const body = element("tbody", {}, ...rows.map(([name, ...cells]) => element("tr", {}, element("th", { scope: "row", title: name }, name), ...cells)));
  return element("div", { className: "scroll" }, element("table", { className }, head, body));
}

function ranking({ reply }, names, order, previous) {
  const highest = Math.max(...order.map((at) => reply.scores[at]), 1e-30);
  const outputs = Object.entries(reply.outputs ?? {});
  const rows = order.map((at) => {
    const bar = element("span");
    bar.style.width = `${(100 * Math.max(reply.scores[at], 0)) / highest}%`;
    const change = previous ? reply.scores[at] - previous[at] : 0;
    const moved = Math.abs(change) < 5e-5 ? "" : `${change > 0 ? "+" : "−"}${Math.abs(change).toFixed(4)}`;
    return [
      names[at],
      element("td", { className: "score" }, reply.scores[at].toFixed(4)),
      element("td", { className: change > 0 ? "up" : "down" }, moved),
      ...outputs.map(([, values]) => element("td", {}, values[at].toFixed(4))),
      ...(reply.ecpm ? [element("td", {}, reply.ecpm[at].toFixed(2))] : []),
      element("td", { className: "bar" }, bar),
    ];
  });
  return table("ranking", ["Candidate", "Score", "Change", ...outputs.map(([name]) => name), ...(reply.ecpm ? ["eCPM"] : []), ""], rows);
}

function without(request, features, entry) {
  const { numbers, times } = model.features.histories.find((each) => each.features[0].name === features[0]);
  const parts = [...features, ...numbers.map((each) => each.name), times?.name];
  const lists = Object.entries(request.history).map(([name, list]) => {
    const isPart = parts.includes(name) && Array.isArray(list);
    return [name, isPart ? list.filter((_, at) => at !== entry) : list];
  });
  return { ...request, history: Object.fromEntries(lists) };
}

function heatMap({ request }, names, order, { features, weights, padding, events }) {
  const sent = features.filter((name) => Array.isArray(request.history?.[name]));
  const entries = [...weights[order[0]].keys()].slice(-MOST_ENTRIES);
  if (!entries.length) return [element("p", { className: "hint" }, "This history is empty.")];
  const padded = padding.some(Boolean);
  const rows = order.map((at) => [...entries.map((entry) => weights[at][entry]), ...(padded ? [padding[at]] : [])]);
  const strongest = Math.max(...rows.flat().map(Math.abs), 1e-9);
  const buttons = entries.map((entry) => {
    if (!sent.length) return String(events?.item[entry] ?? `#${entry + 1}`);
    const values = sent.map((name) => String(request.history[name][entry]));
    const onclick = () => score(spell(without(request, features, entry)));
    return element("button", { type: "button", title: `Remove ${values.join(", ")}`, onclick }, values.join("\n"));
  });
  const cell = (weight) => {
    const made = element("td", { title: String(weight) }, weight.toFixed(2));
    made.style.background = `color-mix(in srgb, var(${weight < 0 ? "--against" : "--accent"}) ${(65 * Math.abs(weight)) / strongest}%, Canvas)`;
    return made;
  };
  const part = entries.length < weights[order[0]].length ? `The last ${entries.length} entries` : "The history";
  const source = sent.length ? "in the order sent. Press an entry to remove it." : "from the user's events.";
  return [
    element("p", { className: "hint" }, `${part}, ${source} Blue is a positive weight, and orange a negative one.`),
    table("heat", [sent.join("\n"), ...buttons, ...(padded ? ["padding"] : [])], rows.map((row, at) => [names[order[at]], ...row.map(cell)])),
  ];
}

function results(now, before) {
  const { reply } = now;
  if (!reply.scores.length || reply.order?.length === 0) return [element("p", { className: "hint" }, "There are no candidates to show.")];
  const names = candidateNames(now);
  const everyone = reply.order ?? [...reply.scores.keys()].sort((one, other) => reply.scores[other] - reply.scores[one]);
  const order = everyone.slice(0, MOST_CANDIDATES);
  const comparable = before && JSON.stringify(candidateNames(before)) === JSON.stringify(names);
  const notes = ["unknown", "degraded", "ignored"].filter((kind) => reply[kind]);
  return [
    element("h2", {}, order.length < everyone.length ? `The best ${order.length} candidates` : "Ranked candidates"),
    ranking(now, names, order, comparable && before.reply.scores),
    ...notes.map((kind) => element("p", { className: "hint note" }, `${kind}: ${JSON.stringify(reply[kind])}`)),
    ...Object.entries(reply.attention).flatMap(([unit, each]) => [
      element("h2", {}, unit.startsWith("attention") ? `A${unit.slice(1)}` : `Attention: ${unit}`),
      ...heatMap(now, names, order, each),
    ]),
  ];
}

async function start() {
  try {
    await loadModel();
    await score(editor.value || spell(model.example));
  } catch (error) {
    report(error);
  }
}

for (const form of [byId("editor"), byId("access")]) {
  form.onsubmit = (event) => {
    event.preventDefault();
    model ? score(editor.value) : start();
  };
}
editor.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("editor").requestSubmit();
};
byId("undo").onclick = () => score(earlier.pop(), { remember: false });
byId("reset").onclick = () => model && score(spell(model.example));
start();
