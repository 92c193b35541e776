"use strict";
// Whatever the router says becomes a text node, and never markup.

const EVERY_MS = 1000;
const PATIENCE_MS = 8000;
const ROWS = 12;
const LIVE_SECONDS = 5;
const ENGINES = { vllm: "vLLM", sglang: "SGLang" };
const SVG = "http://www.w3.org/2000/svg";

const $ = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const count = (number) => number.toLocaleString("en");
const rounded = (number) => Number(number.toPrecision(3));
const percent = (share) => `${100 * share}%`;
const time = (s) => (s < 1 ? `${rounded(s * 1000)} ms` : `${rounded(s)} s`);

function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 4);
  return `${rounded(bytes / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function node(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function styled(made, style) {
  Object.assign(made.style, style);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS(SVG, tag);
  Object.entries(attributes).forEach((pair) => made.setAttribute(...pair));
  made.append(...children);
  return made;
}

function figures(workers, requests) {
  const figure = (title, value, note) =>
    node("div", "panel", node("h2", "", title), node("b", "", value), node("small", "", note));
  const waits = requests.map((each) => each.first_token).filter(Boolean).sort((a, b) => a - b);
  const wait = (share) => time(waits[Math.floor(share * waits.length)]);
  const handoffs = requests.map((each) => each.kv_transfer).filter(Boolean);
  const [bytes, seconds] = ["bytes", "seconds"].map((key) => sum(handoffs.map((h) => h[key])));
  const routed = (route) => handoffs.filter((each) => each.route === route).length;
  const transports = [...new Set(handoffs.map((each) => each.transport).filter(Boolean))];
  const decoding = workers.filter((each) => each.role === "decode");
  const failed = requests.filter((each) => each.status >= 500 || each.status === 429).length;
  return [
    figure("In progress", count(sum(decoding.map((each) => each.requests))),
      `${failed} of the latest ${requests.length} failed`),
    figure("First token", waits.length ? wait(0.5) : "–",
      waits.length ? `median; 95% within ${wait(0.95)}` : "median"),
    figure("Disaggregated", handoffs.length ? `${Math.round(100 * routed("disaggregated") / handoffs.length)}%` : "–",
      `${routed("local")} local, ${routed("recomputed")} recomputed`),
    figure("KV moved", size(bytes), `${count(sum(handoffs.map((each) => each.tokens)))} tokens`),
    figure("Transfer speed", seconds ? `${size(bytes / seconds)}/s` : "–",
      transports.length ? `over ${transports.join(", ")}` : "while KV moves"),
  ];
}

function group({ fingerprint, state, prefill, decode }, names) {
  const members = [...prefill, ...decode].map((address) => names.get(address)).join(" ");
  return node("div", `panel heading ${state}`,
    node("b", "", members), node("code", "", fingerprint), node("span", "pill", state));
}

function card(worker) {
  const made = node("article", `panel worker ${worker.state}`, node("div", "heading",
    node("b", "", worker.name), node("code", "", worker.address),
    node("small", "engine", ENGINES[worker.engine] ?? worker.engine ?? ""), node("span", "pill", worker.state)));
  if (worker.blocks_total !== null) {
    const used = worker.blocks_in_use / (worker.blocks_total || 1);
    const facts = [
      [`of ${count(worker.blocks_total)} blocks`, worker.blocks_in_use],
      ["running", worker.requests],
      worker.role === "prefill" ? ["leased", worker.leases] : ["tokens pulled", worker.tokens_pulled],
      ["served", worker.requests_total],
    ];
    made.append(
      node("div", `pool ${worker.role}`, styled(node("i", ""), { width: percent(used) })),
      node("dl", "", ...facts.map(([name, value]) =>
        node("div", "", node("dt", "", name), node("dd", "", count(value))))));
  }
  if (worker.reason) made.append(node("p", "", worker.reason));
  return made;
}

// A band for each pair, as wide as its share of the bytes. Dots run while the pair is in use.
function flows(cards, requests) {
  const pairs = new Map();
  for (const { prefill, decode, kv_transfer, spans, age } of requests) {
    if (!(spans.transfer && cards.has(prefill) && cards.has(decode))) continue;
    const key = `${prefill} ${decode}`;
    const pair = pairs.get(key) ?? { ends: [prefill, decode], bytes: 0, live: false };
    pair.bytes += kv_transfer?.bytes ?? 0;
    pair.live ||= age - spans.transfer[1] < LIVE_SECONDS;
    pairs.set(key, pair);
  }
  const { top, width } = $("flows").getBoundingClientRect();
  const most = Math.max(1, ...[...pairs.values()].map((pair) => pair.bytes));
  const bands = [], labels = [];
  for (const { ends, bytes, live } of pairs.values()) {
    const boxes = ends.map((address) => cards.get(address).getBoundingClientRect());
    const [left, right] = boxes.map((box) => box.top + box.height / 2 - top);
    const lean = Math.max(-24, Math.min(24, (right - left) / 4));
    const [from, to] = [left + lean, right - lean];
    const d = `M0 ${from}C${width / 2} ${from} ${width / 2} ${to} ${width} ${to}`;
    bands.push(shape("path", { d, "stroke-width": 3 + (19 * bytes) / most }));
    if (live) bands.push(shape("path", { d, class: "live" }));
    const [x, y] = Math.abs(lean) > 8 ? [0.15 * width, from + 0.04 * (to - from)] : [width / 2, from];
    if (bytes && pairs.size <= 9) labels.push(shape("text", { x, y: y + 4 }, size(bytes)));
  }
  return [...bands, ...labels];
}

function outcome({ status, kv_transfer: moved, failovers }) {
  if (status === 499) return node("span", "queue", "client left");
  if (status >= 400) return node("span", "failed", `status ${status}`);
  if (!moved) return node("span", "queue", "–");
  const text = moved.bytes ? `${size(moved.bytes)} in ${time(moved.seconds)}` : moved.route;
  const troubled = failovers || moved.route === "recomputed";
  return node("span", troubled ? "degraded" : "", failovers ? `${text}, retried` : text);
}

// What the policy knew of each worker that it chose.
function reasons({ why, prefill, decode }, names) {
  const choice = (address, { policy, among, cached, most_cached: most, stored, requests }) => {
    const facts = [`${count(cached)} tokens cached`];
    if (most > cached) facts[0] += ` (another had ${count(most)})`;
    if (stored > cached) facts.push(`${count(stored)} stored`);
    facts.push(`${count(requests)} running`);
    const how = among > 1 ? `${policy} among ${among}` : "the only candidate";
    return `${names.get(address) ?? "?"}, ${how}: ${facts.join(", ")}.`;
  };
  const parts = [
    prefill && choice(prefill, why.prefill),
    why.decode && choice(decode, why.decode),
    why.alone && `No hand-off: ${why.alone}.`,
  ];
  return node("small", "why", parts.filter(Boolean).join(" "));
}

// All rows share one clock, whose right end is the last thing that happened.
function timeline(requests, names) {
  const shown = requests.slice(-ROWS);
  if (!shown.length) return [node("small", "", "No request has come yet.")];
  const end = (each) => Math.max(...Object.values(each.spans).map(([, stop]) => stop)) - each.age;
  const [first, last] = [-shown[0].age, Math.max(...shown.map(end))];
  const length = Math.max(last - first, 1e-3);
  const decade = 10 ** Math.floor(Math.log10(length / 7));
  const step = [1, 2, 5, 10].map((each) => each * decade).find((each) => length / each <= 7);
  const ticks = Array.from({ length: Math.floor(length / step) + 1 }, (_, at) => at * step);
  const at = (made, seconds) => styled(made, { left: percent(seconds / length) });
  const cells = (...texts) => texts.map((text) => node("span", "", text));
  const axis = node("div", "row axis", ...cells("request", "workers", "prompt"),
    node("div", "track", ...ticks.map((tick) => at(node("span", "", tick ? time(tick) : "0"), tick))),
    ...cells("first token", "KV"));
  return [axis, ...shown.flatMap((each) => {
    const bars = Object.entries(each.spans).map(([phase, [start, stop]]) => {
      const bar = at(node("i", phase), start - each.age - first);
      bar.title = `${phase}: ${time(stop - start)}`;
      return styled(bar, { width: percent((stop - start) / length) });
    });
    const way = [each.prefill, each.decode].filter(Boolean).map((a) => names.get(a) ?? "?");
    const id = Object.assign(node("code", "", each.id.split("-")[1].slice(0, 8)), { title: each.id });
    return [node("div", "row", id, ...cells(way.join(" → "), count(each.prompt_tokens)),
      node("div", "track", ...ticks.map((tick) => at(node("hr", ""), tick)), ...bars),
      ...cells(each.first_token ? time(each.first_token) : ""), outcome(each)), reasons(each, names)];
  })];
}

function tell(state, text) {
  Object.assign($("health"), { className: `pill ${state}`, textContent: text });
}

function draw({ model, workers, groups }, { requests }) {
  const cards = new Map(), names = new Map();
  for (const role of ["prefill", "decode"]) {
    const own = workers.filter((worker) => worker.role === role);
    own.forEach((worker, at) => {
      names.set(worker.address, (worker.name = `${role[0].toUpperCase()}${at + 1}`));
      cards.set(worker.address, card(worker));
    });
    $(role).replaceChildren(...own.map((worker) => cards.get(worker.address)));
  }
  $("model").textContent = model;
  $("groups").replaceChildren(...groups.map((each) => group(each, names)));
  $("figures").replaceChildren(...figures(workers, requests));
  $("timeline").replaceChildren(...timeline(requests, names));
  $("flows").replaceChildren(...flows(cards, requests));
  const counted = workers.filter((worker) => worker.state !== "duplicate");
  const ready = counted.filter((worker) => worker.state === "ready");
  const serves = ready.some((worker) => worker.role === "decode");
  const state = !serves ? "failed" : ready.length < counted.length ? "degraded" : "ready";
  tell(state, `${ready.length} of ${counted.length} workers ready`);
}

async function ask(path) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(PATIENCE_MS) });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error.message), { status: response.status });
  return body;
}

async function refresh() {
  const main = document.querySelector("main");
  try {
    const answers = await Promise.all([ask("cluster"), ask("requests")]);
    Object.assign(main, { hidden: false, className: "" });
    draw(...answers);
  } catch (error) {
    if (error.status === 401) {
      sessionStorage.removeItem("token");
      [main.hidden, $("login").hidden] = [true, false];
      $("demand").textContent = `${error.message.split(";")[0].replace("the", "The")}.`;
      tell("", "locked");
      return $("token").focus();
    }
    main.className = "stale";
    tell("failed", "the router does not answer");
  }
  setTimeout(refresh, EVERY_MS);
}

$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header takes nothing else, and no token has anything else.
  sessionStorage.setItem("token", $("token").value.trim().replace(/[^ -~]/g, "?"));
  [$("token").value, $("login").hidden] = ["", true];
  refresh();
});
refresh();
