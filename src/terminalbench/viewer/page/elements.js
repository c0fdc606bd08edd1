// Making elements, and updating them in place. A string is only ever text: nothing on this page is
// parsed as markup.

const HANDLERS = ["onclick", "oninput", "onchange", "ontoggle"];

function h(selector, ...parts) {
  const [name, ...classes] = selector.split(".");
  const element = document.createElement(name || "div");
  element.classList.add(...classes);
  for (const part of parts.flat(Infinity)) {
    if (part instanceof Node || typeof part === "string") element.append(part);
    else if (part && typeof part === "object") setAttributes(element, part);
  }
  return element;
}

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) element[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
}

// Makes `shown` like `fresh`, and keeps every node that it can. The scroll, the focus, the selection
// and what is unfolded belong to nodes, so they stay. Among its like, a node is known by `data-key`,
// or else by its order. The content of one with `data-kept` is left alone.
function patch(shown, fresh) {
  if (shown instanceof Text) {
    if (shown.data !== fresh.data) shown.data = fresh.data;
    return;
  }
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
  for (const name of HANDLERS) shown[name] = fresh[name];
  if (!shown.hasAttribute("data-kept")) patchChildren(shown, fresh.childNodes);
}

function patchChildren(parent, children) {
  const identity = (node) => `${node.nodeName} ${node.classList?.[0]} ${node.dataset?.key}`;
  const spare = Map.groupBy(parent.childNodes, identity);
  const pairs = [...children].map((child) => [spare.get(identity(child))?.shift(), child]);
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const [kept, child] of pairs) {
    if (kept === next) next = next.nextSibling;
    else parent.insertBefore(kept ?? child, next);
    if (kept) patch(kept, child);
  }
}

function table(columns, rows, keys = []) {
  const kind = (index) => (columns[index].startsWith("#") ? ".number" : "");
  const head = columns.map((name, index) => h(`th${kind(index)}`, name.replace("#", "")));
  const body = rows.map((row, number) =>
    h("tr", { "data-key": keys[number] }, row.map((cell, index) => h(`td${kind(index)}`, cell))));
  return h(".scrolls", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

const OUTCOMES = {
  pass: ["✓", "passed"],
  fail: ["✕", "failed"],
  error: ["!", "no verdict"],
  running: ["…", embedded ? "was running" : "running"],
  interrupted: ["–", "interrupted"],
  waiting: ["", "not run"],
};
const badge = (outcome) => h(`span.badge.${outcome}`, OUTCOMES[outcome][1]);
const section = (title, ...parts) => h("section", h("h2", title), parts);
const quiet = (text) => h("p.quiet", text);
const option = (value, label, selected) => h("option", { value, selected, "data-key": value }, label);

function figures(triples) {
  const figure = ([name, value, note]) =>
    h("", { "data-key": name }, h("dt", name), h("dd", value, note && h("small", note)));
  return h("dl.figures", triples.filter(Boolean).map(figure));
}

const count = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const amount = (number) => `${+number.toPrecision(4)}`;
const percent = (share) => (share == null ? "–" : `${(100 * share).toFixed(1)}%`);
const dollars = (cost) => (cost == null ? "unknown" : `$${cost.toFixed(cost && cost < 1 ? 4 : 2)}`);

function duration(seconds) {
  if (seconds < 100) return `${seconds.toFixed(seconds < 1 ? 2 : 1)} s`;
  return seconds < 6000 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

// Test runners colour their output.
const withoutEscapes = (text) => text.replace(/\x1b\[[0-?]*[ -/]*[@-~]/g, "");

// A key that prints nothing is shown by its picture.
const visibleKeys = (text) =>
  text.replace(/[\0-\x08\n-\x1f]/g, (key) =>
    key === "\n" ? "⏎\n" : String.fromCharCode(0x2400 + key.charCodeAt(0)),
  );
