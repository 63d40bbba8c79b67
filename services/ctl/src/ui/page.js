// Names and messages are untrusted text, so they reach the page only as text nodes.

const PAUSE_MS = 2000;
const FEW_NODES = 200;
const LARGE_RACK = 100;

const byId = (id) => document.getElementById(id);
const byName = new Intl.Collator("en", { numeric: true }).compare;
const count = (number) => number.toLocaleString("en", { maximumFractionDigits: 1 });
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const isReclaimed = (resource) => resource.startsWith("reclaimed ");

let state;
/** The racks and nodes that are drawn. While they stay the same, only colours change. */
let layout;
/** By node name. */
let cells = new Map();
let pointedAt;
let drawnUnits;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function fraction(resource, [taken, offered]) {
  if (resource.endsWith("memory")) return `${count(taken / 2 ** 30)} of ${count(offered / 2 ** 30)} GiB`;
  const unit = /^(reclaimed )?cpu$|\.deviceclass\.resource\.k8s\.io\/devices$/.test(resource) ? 1000 : 1;
  return `${count(taken / unit)} of ${count(offered / unit)}`;
}

function age(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "m"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)}${unit}`;
}

const percent = (part, whole) => Math.min(100, Math.ceil((100 * part) / whole));

function shade(colour, part, whole) {
  return whole > 0 ? `color-mix(in srgb, var(--${colour}) ${percent(part, whole)}%, var(--empty))` : "var(--absent)";
}

function background(node) {
  const amounts = (resource) => node.amounts[state.resources.indexOf(resource)];
  const [resource, measure] = byId("reclaimed").value.split(",");
  const [taken, offered] = amounts(resource);
  const whole = offered > 0 ? amounts(resource.replace("reclaimed ", ""))[1] : 0;
  const below = measure === "taken" ? shade("reclaimed", taken, offered) : shade("reclaimed", offered, whole);
  return `linear-gradient(${shade("requested", ...amounts(byId("requested").value))} 60%, ${below} 60%)`;
}

function drawTotals(nodes) {
  const total = (resource, index) => {
    const sums = [0, 1].map((side) => nodes.reduce((sum, node) => sum + node.amounts[index][side], 0));
    const [bar, share] = [element("i"), sums[1] > 0 ? percent(...sums) : 0];
    const colour = isReclaimed(resource) ? "reclaimed" : "requested";
    bar.style.background = `linear-gradient(90deg, var(--${colour}) ${share}%, var(--empty) ${share}%)`;
    return element("div", "", element("b", "", resource), fraction(resource, sums), bar);
  };
  byId("totals").replaceChildren(...state.resources.map(total));
}

function drawChoices() {
  const [select, names] = [byId("requested"), state.resources.filter((name) => !isReclaimed(name))];
  if (String([...select.options].map((option) => option.value)) === String(names)) return;
  const nodes = Object.values(state.racks).flat();
  const isCommon = (name) => 2 * nodes.filter((node) => node.amounts[state.resources.indexOf(name)][1] > 0).length > nodes.length;
  const usual = names.find((name) => name.endsWith("/gpu") && isCommon(name)) ?? "cpu";
  const chosen = names.includes(select.value) ? select.value : usual;
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

function drawRacks(matches) {
  const racks = Object.entries(state.racks)
    .map(([rack, nodes]) => [rack, nodes.filter((node) => matches(rack) || matches(node.name))])
    .filter(([, nodes]) => nodes.length > 0)
    .sort(([a], [b]) => (a === "") - (b === "") || byName(a, b));
  const wanted = JSON.stringify(racks.map(([rack, nodes]) => [rack, nodes.map((node) => node.name)]));
  if (wanted !== layout) {
    [layout, cells] = [wanted, new Map()];
    const box = ([rack, nodes]) => {
      const row = element("div");
      for (const { name } of nodes.toSorted((a, b) => byName(a.name, b.name))) {
        cells.set(name, row.appendChild(element("i", "node")));
      }
      return element("div", nodes.length > LARGE_RACK ? "rack large" : "rack", element("h3", "", rack || "no label"), row);
    };
    byId("racks").replaceChildren(...racks.map(box));
    byId("racks").classList.toggle("few", cells.size <= FEW_NODES);
  }
  for (const node of racks.flatMap(([, nodes]) => nodes)) {
    const [cell, colours] = [cells.get(node.name), background(node)];
    if (cell.colours !== colours) cell.style.background = cell.colours = colours;
    cell.classList.toggle("trouble", node.trouble !== null);
    cell.node = node;
  }
  byId("nodes-title").textContent = `${counted(cells.size, "node")}, by ${state.rackLabel}`;
}

function drawDetail() {
  const node = cells.get(pointedAt)?.node;
  if (!node) return;
  const figures = state.resources.flatMap((resource, index) =>
    node.amounts[index].some(Boolean) ? [`${resource} ${fraction(resource, node.amounts[index])}`] : [],
  );
  byId("detail").replaceChildren(element("b", "", node.name), ` ${[node.trouble ?? [], figures].flat().join(" · ")}`);
}

function drawUnits(matches) {
  const texts = (unit) => [
    `${unit.kind} ${unit.namespace}/${unit.name}`,
    [unit.state, counted(unit.waiting, "pod"), `priority ${unit.priority}`, age(unit.waitingSeconds ?? 0)].join(" · "),
    unit.reason && `${unit.reason}: ${unit.message.replaceAll("resource.katalyst.kubewharf.io/", "")}`,
  ];
  const rows = state.units.map(texts).filter((row) => row.some(matches));
  const wanted = JSON.stringify(rows.map(([title, , why]) => [title, why]));
  // Rows that stay are kept, and so is any text that is selected in them.
  if (wanted !== drawnUnits) {
    drawnUnits = wanted;
    const item = ([title, , why]) => element("li", "", element("b", "", title), element("small"), why);
    byId("units").replaceChildren(...rows.map(item));
  }
  byId("units").querySelectorAll("small").forEach((line, index) => (line.textContent = rows[index][1]));
  const shown = rows.length < state.totalUnits ? `, ${count(rows.length)} shown` : "";
  byId("units-title").textContent = `${counted(state.totalUnits, "unit")} waiting${shown}`;
}

function draw() {
  if (!state) return;
  const filter = byId("filter").value.trim().toLowerCase();
  const matches = (text) => text.toLowerCase().includes(filter);
  byId("summary").textContent = `${counted(state.schedulers, "scheduler")}, and the cache at ${state.cache}`;
  drawTotals(Object.values(state.racks).flat());
  drawChoices();
  drawRacks(matches);
  drawDetail();
  drawUnits(matches);
}

async function poll() {
  if (!document.hidden || !state) {
    let failure;
    try {
      const response = await fetch("state");
      if (response.ok) state = await response.json();
      else failure = await response.text();
    } catch {
      failure = "`ullage ui` does not answer";
    }
    byId("error").textContent = failure ? `Not up to date: ${failure}` : "";
    byId("error").hidden = !failure;
    document.body.classList.toggle("outdated", Boolean(failure));
    draw();
  }
  setTimeout(poll, PAUSE_MS);
}

for (const id of ["filter", "requested", "reclaimed"]) byId(id).addEventListener("input", draw);
byId("racks").addEventListener("pointerover", ({ target }) => {
  pointedAt = target.node?.name ?? pointedAt;
  drawDetail();
});
poll();
