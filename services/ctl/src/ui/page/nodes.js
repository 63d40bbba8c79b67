// The racks and their nodes. They are one stop for Tab, and the arrow keys move among them.

import { byId, element, update } from "./dom.js";
import { byName, count, counted, percent, quantity, short } from "./format.js";

const FEW_NODES = 120;
const LARGE_RACK = 100;
const SIGNS = { reserved: "R", tainted: "!", "stale report": "!" };

/** The `data-choose` of the button that Tab stops at. */
let stop;

export function drawNodes(state, resource) {
  const column = state.capacity.findIndex((it) => it.resource === resource);
  const [found, lit] = [state.foundNodes && new Set(state.foundNodes), new Set(state.chosen?.nodes)];
  const racks = state.racks
    .map((rack) => ({ ...rack, nodes: rack.nodes.filter((node) => !found || found.has(node.name)) }))
    .filter((rack) => rack.nodes.length > 0)
    .sort((a, b) => (a.name === "") - (b.name === "") || byName(a.name, b.name));
  const isShown = (rack) => stop === `rack:${rack.name}` || rack.nodes.some((node) => stop === `node:${node.name}`);
  if (!racks.some(isShown)) stop = `rack:${racks[0]?.name}`;
  const button = (choose, attributes, ...children) =>
    element("button", { ...attributes, "data-choose": choose, tabindex: choose === stop ? "0" : "-1" }, ...children);

  const cell = ({ name, amounts, mark }) => {
    const [requested, allocatable] = amounts[column] ?? [0, 0];
    const figures = `${quantity(resource, requested)} of ${quantity(resource, allocatable)} ${short(resource)}`;
    const label = [name, mark, figures].filter(Boolean).join(", ");
    return button(`node:${name}`, {
      class: ["node", allocatable === 0 && "absent", lit.has(name) && "lit"].filter(Boolean).join(" "),
      part: percent(requested, allocatable),
      title: label,
      "aria-label": label,
      "aria-current": lit.has(name) && "true",
      "data-mark": mark && (SIGNS[mark] ?? "✕"),
    });
  };
  const box = ({ name, free, nodes }) =>
    element(
      "div",
      { class: nodes.length > LARGE_RACK ? "rack large" : "rack" },
      button(`rack:${name}`, {}, element("span", { class: "link" }, name || "no label"), `: ${quantity(resource, free[column])} free`),
      element("div", {}, nodes.toSorted((a, b) => byName(a.name, b.name)).map(cell)),
    );
  const [shown, total] = [racks, state.racks].map((all) => all.reduce((sum, rack) => sum + rack.nodes.length, 0));
  update(byId("nodes-title"), `${found ? `${count(shown)} of ` : ""}${counted(total, "node")}, by ${state.rackLabel}`);
  byId("nodes").classList.toggle("few", shown <= FEW_NODES);
  update(byId("nodes"), racks.map(box));
}

byId("nodes").addEventListener("focusin", ({ target }) => {
  if (!target.dataset.choose) return;
  byId("nodes").querySelector('[tabindex="0"]')?.setAttribute("tabindex", "-1");
  target.tabIndex = 0;
  stop = target.dataset.choose;
});

byId("nodes").addEventListener("keydown", (event) => {
  const all = [...byId("nodes").querySelectorAll("button")];
  const [index, rack] = [all.indexOf(event.target), event.target.closest(".rack")];
  const moves = {
    ArrowRight: all[index + 1],
    ArrowLeft: all[index - 1],
    ArrowDown: rack?.nextElementSibling?.firstChild,
    ArrowUp: rack?.previousElementSibling?.firstChild,
    Home: all[0],
    End: all.at(-1),
  };
  if (!(event.key in moves) || event.altKey) return;
  event.preventDefault();
  moves[event.key]?.focus();
});
