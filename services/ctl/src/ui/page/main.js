// Polls the state, and keeps what the user has searched for and chosen in the URL.

import { byId, element, update } from "./dom.js";
import { age, counted, short } from "./format.js";
import { drawNodes } from "./nodes.js";
import { drawPlot } from "./plot.js";
import { drawCapacity, drawChosen, drawEvictions, drawJobs, drawQueues, drawUnits } from "./tables.js";

const PAUSE_MS = 2000;
const TYPING_MS = 200;
/** After this long without an answer the data counts as old. The request itself goes on. */
const PATIENCE_MS = 6000;

const view = () => new URLSearchParams(location.search);
let timer;
let request;
/** When the state that is shown came. */
let shownAt;
/** Why that is not the present state, or why nothing is scheduled. */
let problem = "";
/** A screen reader is told of the next state, as the user has asked for something. */
let isAwaited = false;

function drawBanner() {
  const isLate = request && performance.now() - request.began > PATIENCE_MS;
  const text = isLate ? "Not up to date: `ullage ui` is slow to answer." : problem;
  const isOld = text.startsWith("Not up to date") && shownAt !== undefined;
  byId("banner").hidden = !text;
  update(byId("problem"), text);
  update(byId("data-age"), isOld && `What is shown is ${age((performance.now() - shownAt) / 1000)} old.`);
}

function drawOptions(id, values, chosen) {
  update(byId(id), [...new Set([...values, chosen])].map((value) => element("option", { value }, short(value))));
  if (byId(id).value !== chosen) byId(id).value = chosen;
}

function draw(state, asked) {
  const resources = state.capacity.map((it) => it.resource);
  const usual = resources.find((name) => name.includes("gpu")) ?? "cpu";
  const resource = resources.includes(asked.get("resource")) ? asked.get("resource") : usual;
  update(byId("summary"), `${counted(state.schedulers, "scheduler")} connected`);
  byId("summary").title = `The cache is at ${state.cache}`;
  drawOptions("resource", resources, resource);
  drawOptions("racks", state.rackLabels, state.rackLabel);
  drawCapacity(state);
  drawPlot(state, resource);
  drawNodes(state, resource);
  drawJobs(state);
  drawQueues(state, resource, (asked.get("q") ?? "").trim().toLowerCase());
  drawUnits(state);
  drawEvictions(state);
  const chosen = drawChosen(state, asked.get("chosen"));
  const found = state.foundNodes && `Found ${counted(state.foundNodes.length, "node")}, ${counted(state.foundJobs, "running job")} and ${counted(state.foundUnits, "waiting unit")}.`;
  if (isAwaited) update(byId("announcement"), [found, chosen].filter(Boolean).join(" "));
  if (isAwaited === "chosen" && chosen) byId("chosen").scrollIntoView({ block: "nearest" });
  isAwaited = false;
}

async function poll() {
  clearTimeout(timer);
  request?.abort();
  const [own, asked] = [Object.assign(new AbortController(), { began: request?.began ?? performance.now() }), view()];
  request = own;
  let state;
  try {
    const response = await fetch(`state?${asked}`, { signal: own.signal });
    if (response.ok) state = await response.json();
    else problem = `Not up to date: ${await response.text()}.`;
  } catch {
    if (own.signal.aborted) return;
    problem = "Not up to date: `ullage ui` does not answer.";
  }
  request = undefined;
  timer = setTimeout(() => document.hidden || poll(), PAUSE_MS);
  if (state) {
    shownAt = performance.now();
    problem = state.schedulers === 0 ? "No scheduler is connected, so no pod is being placed." : "";
    draw(state, asked);
  }
  drawBanner();
}

/** Back undoes a choice. Typing only replaces the URL. */
function set(name, value) {
  const next = view();
  if (value) next.set(name, value);
  else next.delete(name);
  if (name === "racks" && next.get("chosen")?.startsWith("rack:")) next.delete("chosen");
  history[name === "q" ? "replaceState" : "pushState"](null, "", next.size > 0 ? `?${next}` : location.pathname);
  isAwaited = name;
  clearTimeout(timer);
  timer = setTimeout(poll, name === "q" ? TYPING_MS : 0);
}

function close() {
  if (byId("chosen").contains(document.activeElement)) byId("nodes").querySelector('[tabindex="0"]')?.focus();
  set("chosen", "");
}

function load() {
  byId("q").value = view().get("q") ?? "";
  poll();
}

for (const id of ["q", "resource", "racks"]) byId(id).addEventListener("input", () => set(id, byId(id).value));
document.addEventListener("click", ({ target }) => {
  const choice = target.closest("[data-choose]")?.dataset.choose;
  if (choice === "none") return close();
  // The button may be gone once the panel shows something else.
  if (choice && byId("chosen").contains(target)) byId("chosen").focus();
  if (choice) set("chosen", choice);
});
document.addEventListener("keydown", (event) => {
  if (event.target === byId("q")) return;
  if (event.key === "Escape" && view().has("chosen")) close();
  if (event.key === "/") {
    event.preventDefault();
    byId("q").focus();
  }
});
document.addEventListener("visibilitychange", () => document.hidden || poll());
addEventListener("popstate", load);
setInterval(drawBanner, 1000);
load();
