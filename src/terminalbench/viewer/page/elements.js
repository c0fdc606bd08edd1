// Making elements. A string is only ever text: nothing on this page is parsed as markup.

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
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
}

function table(columns, rows) {
  const kind = (index) => (columns[index].startsWith("#") ? ".number" : "");
  const head = columns.map((name, index) => h(`th${kind(index)}`, name.replace("#", "")));
  const body = rows.map((row) => h("tr", row.map((cell, index) => h(`td${kind(index)}`, cell))));
  return h(".scrolls", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

const OUTCOMES = {
  pass: ["✓", "passed"],
  fail: ["✕", "failed"],
  error: ["!", "no verdict"],
  running: ["…", "running"],
  interrupted: ["–", "interrupted"],
  waiting: ["", "not run"],
};
const badge = (outcome) => h(`span.badge.${outcome}`, OUTCOMES[outcome][1]);
const section = (title, ...parts) => h("section", h("h2", title), parts);
const quiet = (text) => h("p.quiet", text);

const count = (number) => number.toLocaleString("en");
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
