// Names and messages are untrusted text, so they reach the page only as text nodes and attribute values.

export const byId = (id) => document.getElementById(id);

/** Attributes and children that are false or absent are left out. `part` and `indent` are styles, which the page's policy allows only this way. */
export function element(tag, { part, indent, ...attributes }, ...children) {
  const isDrawn = tag === "svg" || tag === "polyline";
  const made = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) if (value) made.setAttribute(name, value);
  if (part !== undefined) made.style.setProperty("--part", `${part}%`);
  if (indent) made.style.paddingLeft = `${indent}em`;
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

/** Gives `parent` these children by changing only what differs, so that focus, scrolling and selected text stay. */
export function update(parent, ...children) {
  const wanted = children.flat().filter(Boolean).map((it) => (it instanceof Node ? it : document.createTextNode(it)));
  const shown = [...parent.childNodes];
  wanted.forEach((next, index) => {
    const old = shown[index];
    if (!old) parent.append(next);
    else if (old.nodeName !== next.nodeName) old.replaceWith(next);
    else if (old.isEqualNode(next)) return;
    else if (old instanceof Text) old.data = next.data;
    else {
      for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of next.attributes) {
        if (name === "style") old.style.cssText = value;
        else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      }
      update(old, [...next.childNodes]);
    }
  });
  for (const old of shown.slice(wanted.length)) old.remove();
}

/** A button that chooses a node, a rack, a job or a queue. */
export const link = (kind, name, text = name) =>
  name ? element("button", { class: "link", "data-choose": `${kind}:${name}` }, text) : "–";

/** Each row has `cells`, of which the first is its heading. A cell that is a list may wrap. */
export function table(label, heads, rows) {
  const cell = (content) => element("td", { class: Array.isArray(content) && "wide" }, content);
  const row = ({ cells: [first, ...rest], isLit, indent }) =>
    element("tr", { class: isLit && "lit", "aria-current": isLit && "true" }, element("th", { scope: "row", indent }, first), rest.map(cell));
  const head = element("thead", {}, element("tr", {}, heads.map((text) => element("th", { scope: "col" }, text))));
  const whole = element("table", {}, head, element("tbody", {}, rows.map(row)));
  return rows.length > 0 && element("div", { class: "scroll", role: "group", "aria-label": label, tabindex: "0" }, whole);
}
