// Showing the view that the address names, keeping it current, and the keyboard.

const POLL_MS = 1500;
const [trail, main, footer] = ["trail", "view", "keys"].map((id) => document.getElementById(id));
const lastGrid = {}; // Each run's filters, for the way back from a trial.
let view, visits = 0;

async function viewFor(wanted) {
  const runs = await load("runs");
  if (!wanted.run) {
    let shown = JSON.stringify(runs);
    const list = runsView(runs);
    list.update = (latest) => {
      if (shown !== (shown = JSON.stringify(latest))) main.replaceChildren(runsView(latest).element);
    };
    return list;
  }
  const run = runs.find((each) => each.key === wanted.run);
  if (!run) throw new Error(`There is no run ${wanted.run} here.`);
  const crumbs = [["Runs", "#"]];
  if (!wanted.task) return { crumbs, ...(await gridView(run)) };
  crumbs.push([subject(run), lastGrid[run.key] ?? link({ run: run.key })]);
  return { crumbs, ...(await trialView(runs, run, wanted)) };
}

async function show() {
  const visit = ++visits;
  const next = await viewFor(place()).catch((error) => ({
    title: "Not found",
    crumbs: [["Runs", "#"]],
    element: h("p.finding.error", { role: "alert" }, error.message),
  }));
  if (visit !== visits) return next.dispose?.();
  view?.dispose?.();
  view = next;
  const crumbs = view.crumbs ?? [];
  document.title = `${view.title} · terminalbench`;
  trail.replaceChildren(h("strong", "terminalbench"), ...crumbs.map(([name, href]) => h("a", { href }, name)));
  main.replaceChildren(view.element);
  const hints = [...(view.hints ?? []), ...(crumbs.length ? [["u", "up"]] : [])];
  footer.replaceChildren(...hints.map(([key, what]) => h("span", h("kbd", key), what)));
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
  await view.mount?.();
}

async function poll() {
  try {
    if (!document.hidden) await view?.update?.(await load("runs"));
    trail.classList.remove("offline");
  } catch {
    trail.classList.add("offline");
  }
  setTimeout(poll, POLL_MS);
}

addEventListener("hashchange", ({ oldURL }) => {
  const { hash } = new URL(oldURL), left = new URLSearchParams(hash.slice(1));
  if (left.has("run") && !left.has("task")) lastGrid[left.get("run")] = hash;
  show();
});

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest("select, .player")) return;
  if (event.target.closest("input") && event.key !== "ArrowDown") {
    if (event.key === "Escape") main.focus();
    return;
  }
  const action = event.key === "u" ? () => trail.querySelector("a:last-child")?.click() : view?.keys?.[event.key];
  if (action) {
    event.preventDefault();
    action();
  }
});

// With one run there is nothing to choose from.
load("runs").then((runs) => {
  if (!location.hash && runs.length === 1) notePlace({ run: runs[0].key });
}).finally(show);
if (!embedded) setTimeout(poll, POLL_MS);
