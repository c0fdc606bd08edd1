// Showing the view that the address names, keeping it current, and the keyboard.
//
// A view has `read(runs)`, which loads its documents, and `render()`, which gives its title, crumbs
// and element. It may have `mount()`, called once that is in the page, `dispose()`, `keys`, `hints`
// and `isLive()`, if it can change while the list of runs does not.

const POLL_MS = 1500;
const [trail, main, footer] = ["trail", "view", "keys"].map((id) => document.getElementById(id));
const positions = new Map([[location.hash, history.state?.position]]);
let view, problem, shownRuns, visits = 0;

function viewFor(wanted, position) {
  if (!wanted.run) return runsView();
  if (wanted.against) return comparisonView(wanted);
  return wanted.task ? trialView(wanted) : gridView(wanted.run, position?.rows);
}

function redraw() {
  const { title, crumbs, element } = problem
    ? { title: "Not found", crumbs: [ALL_RUNS], element: h("p.finding.error", { role: "alert" }, problem.message) }
    : view.render();
  const hints = [...((!problem && view.hints) || []), ...(crumbs.length ? [["u", "up"]] : [])];
  document.title = `${title} · terminalbench`;
  patchChildren(trail, [h("strong", "terminalbench"), ...crumbs.map(([name, href]) => h("a", { href }, name))]);
  patchChildren(main, [element]);
  patchChildren(footer, hints.map(([key, what]) => h("span", h("kbd", key), what)));
  if (!problem) return view.mount?.();
}

const position = () => ({
  top: scrollY,
  rows: main.querySelectorAll(".row").length,
  focused: document.activeElement.getAttribute("href"),
});

async function show() {
  const visit = ++visits, wanted = place();
  // A link opens an attempt at its top. Only going back returns to the middle of one.
  const earlier = history.state || !wanted.task ? positions.get(location.hash) : null;
  const next = viewFor(wanted, earlier);
  const failure = await load("runs").then(next.read).then(() => null, (error) => error);
  if (visit !== visits) return;
  view?.dispose?.();
  [view, problem, shownRuns] = [next, failure, null];
  view.visit = visit;
  history.replaceState({}, "");
  main.replaceChildren();
  const mounted = redraw();
  const focused = earlier?.focused && main.querySelector(`[href="${CSS.escape(earlier.focused)}"]`);
  (focused || main).focus({ preventScroll: true });
  scrollTo(0, earlier?.top ?? 0);
  await mounted;
}

async function update() {
  const updated = view;
  let failure = null;
  try {
    const runs = await load("runs"), text = JSON.stringify(runs);
    trail.classList.remove("offline");
    if (text === shownRuns && !problem && !updated.isLive?.()) return;
    await updated.read(runs);
    shownRuns = text;
  } catch (error) {
    if (error instanceof NotConnected) return trail.classList.add("offline");
    failure = error;
  }
  if (updated.visit !== visits) return;
  problem = failure;
  await redraw();
}

async function poll() {
  try {
    if (view && !document.hidden) await update();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

history.scrollRestoration = "manual";
addEventListener("beforeunload", () => history.replaceState({ position: position() }, ""));

addEventListener("hashchange", ({ oldURL }) => {
  const { hash } = new URL(oldURL), left = new URLSearchParams(hash.slice(1));
  if (left.has("run") && !left.has("task") && !left.has("against")) lastGrid.set(left.get("run"), hash);
  positions.set(hash, position());
  show();
});

// Ours come before the player's own keys, some of which are the same.
addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("select, input[type=search]")) {
    if (event.key === "Escape") main.focus({ preventScroll: true });
    if (event.key !== "ArrowDown" || event.target.matches("select")) return;
  }
  const up = () => trail.querySelector("a:last-child")?.click();
  const action = event.key === "u" ? up : !problem && view?.keys?.[event.key];
  if (action) {
    event.preventDefault();
    event.stopPropagation();
    action();
  }
}, { capture: true });

// With one run there is nothing to choose from.
load("runs").then((runs) => {
  if (!location.hash && runs.length === 1) notePlace({ run: runs[0].key });
}).finally(show);
if (!embedded) setTimeout(poll, POLL_MS);
