// The share of one resource that was requested, over the last hour or as much of it as is known.

import { byId, element, update } from "./dom.js";
import { age, percent, short } from "./format.js";

const SHORTEST_SPAN = 120;
/** The line is broken where no sample was taken for this many seconds. */
const GAP = 35;

export function drawPlot({ now, samples, capacity }, resource) {
  const present = { at: now, amounts: capacity.map((it) => [it.resource, it.requested, it.allocatable]) };
  const points = [...samples, present].map(({ at, amounts }) => {
    const [, requested, allocatable] = amounts.find(([name]) => name === resource) ?? [resource, 0, 0];
    return { at, share: percent(requested, allocatable) };
  });
  const span = Math.max(SHORTEST_SPAN, now - points[0].at);
  const lines = [];
  points.forEach(({ at, share }, index) => {
    const point = `${(100 - (100 * (now - at)) / span).toFixed(2)},${100 - share}`;
    if (index === 0 || at - points[index - 1].at > GAP) lines.push([point]);
    lines.at(-1).push(point);
  });
  const shares = points.map((it) => it.share);
  const summary = `${shares.at(-1)}% now, and from ${Math.min(...shares)}% to ${Math.max(...shares)}% in this time`;
  update(
    byId("plot"),
    element("figcaption", {}, element("b", {}, `Requested ${short(resource)}`), `: ${summary}`),
    element(
      "svg",
      { viewBox: "0 -2 100 104", preserveAspectRatio: "none", role: "img", "aria-label": summary },
      lines.map((line) => element("polyline", { points: line.join(" ") })),
    ),
    element("p", { class: "faint" }, [`${age(span)} ago`, "0 to 100%", "now"].map((text) => element("span", {}, text))),
  );
}
