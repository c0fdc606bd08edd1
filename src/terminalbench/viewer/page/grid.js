// One run: its tasks by their attempts, with search, filters and the causes of its failures.

// More are drawn as the reader scrolls, so a large run is as quick as a small one.
const ROWS_AT_ONCE = 150;
const CELLS_AT_ONCE = 1500;
const MAX_CAUSES = 50;

function filterControls(run, tasks, choose) {
  const cells = tasks.flatMap((task) => task.cells);
  const choices = {
    outcome: Object.keys(OUTCOMES),
    fault: cells.map((cell) => cell.fault),
    flag: cells.flatMap((cell) => cell.flags ?? []),
    category: tasks.map((task) => task.category),
    ...(run.audit && { audit: cells.flatMap((cell) => cell.audit ?? []) }),
  };
  const wanted = place();
  return Object.entries(choices).map(([name, seen]) => {
    const values = [...new Set([...seen, wanted[name]].filter(Boolean))];
    const label = (value) => (name === "outcome" && OUTCOMES[value]?.[1]) || value;
    return h("select",
      { "aria-label": name, disabled: !values.length, onchange: (event) => choose(name, event.target.value) },
      option("", `Any ${name}`), values.map((value) => option(value, label(value), value === wanted[name])));
  });
}

function causesPart(failures, choose) {
  const { cause: chosen } = place();
  const item = ({ cause, trials, tasks }) =>
    h("button.cause",
      { "data-key": cause, "aria-pressed": `${cause === chosen}`, onclick: () => choose("cause", cause === chosen ? "" : cause) },
      h("strong", count(trials)),
      h("span", cause, h("small", tasks.length > 2 ? counted(tasks.length, "task") : tasks.join(", "))));
  const listed = failures.filter(({ cause }, index) => index < MAX_CAUSES || cause === chosen);
  // A link may name a cause that a regrade has removed. It must still be possible to clear it.
  if (chosen && !listed.some(({ cause }) => cause === chosen)) listed.push({ cause: chosen, trials: 0, tasks: [] });
  return h("details.causes", { open: Boolean(chosen) || !matchMedia("(max-width: 860px)").matches },
    h("summary", "Failures by cause"),
    listed.length ? listed.map(item) : quiet("No attempt has failed."),
    failures.length > listed.length && quiet(`And ${counted(failures.length - listed.length, "rarer cause")}.`));
}

function matching(tasks, wanted) {
  const words = (wanted.search ?? "").toLowerCase().split(/\s+/).filter(Boolean);
  const rows = [];
  for (const task of tasks) {
    if (wanted.category && task.category !== wanted.category) continue;
    const fits = task.cells.map((cell) => {
      const text = words.length ? [task.id, task.category, cell.why, cell.cause].join(" ").toLowerCase() : "";
      return (
        ["outcome", "fault", "cause"].every((name) => !wanted[name] || cell[name] === wanted[name]) &&
        (!wanted.flag || Boolean(cell.flags?.includes(wanted.flag))) &&
        (!wanted.audit || Boolean(cell.audit?.includes(wanted.audit))) &&
        words.every((word) => text.includes(word))
      );
    });
    if (fits.includes(true)) rows.push({ task, fits });
  }
  return rows;
}

function cellLink(run, task, attempt, cell) {
  const [mark, word] = OUTCOMES[cell.outcome];
  const label = `${task}, attempt ${attempt}: ${word}${cell.why ? `. ${cell.why}` : ""}`;
  const href = link({ run: run.key, task, attempt });
  return h(`a.cell.${cell.outcome}${cell.flags || cell.audit?.includes("suspect") ? ".flagged" : ""}`,
    { href, title: label, "aria-label": label }, mark);
}

function gridRow(run, { task, fits }) {
  const cells = task.cells.map((cell, index) => {
    const element = cellLink(run, task.id, index + 1, cell);
    element.classList.toggle("faded", !fits[index]);
    element.tabIndex = index ? -1 : 0;
    return element;
  });
  const [passes, failures] = ["pass", "fail"].map((name) => task.cells.filter((cell) => cell.outcome === name).length);
  const verdicts = passes + failures;
  const why = task.cells.find((cell, index) => fits[index] && cell.why)?.why;
  return h(".row", { "data-key": task.id },
    h(".name", task.id, h("small", task.category ?? "")),
    h(".passes", { title: `${count(passes)} passed, of ${count(verdicts)} with a verdict` },
      verdicts ? `${passes}/${verdicts}` : "–"),
    h(".cells", cells),
    h(".why", why ?? ""));
}

function moveInGrid(down, across) {
  const cell = document.activeElement.closest(".row .cell");
  if (!cell) return main.querySelector(".row .cell")?.focus();
  const column = [...cell.parentNode.children].indexOf(cell) + across;
  const row = cell.closest(".row");
  const target = down > 0 ? row.nextSibling : down < 0 ? row.previousSibling : row;
  target?.querySelectorAll(".cell")[column]?.focus();
}

function gridView(key, drawn = 0) {
  const current = loader();
  const nearEnd = new IntersectionObserver((ends) => ends.at(-1).isIntersecting && showMore());
  let runs, run, grid;
  const batch = () => Math.max(1, Math.min(ROWS_AT_ONCE, Math.floor(CELLS_AT_ONCE / run.k)));

  function showMore() {
    drawn += batch();
    redraw();
  }

  function choose(name, value) {
    notePlace({ [name]: value });
    drawn = 0;
    redraw();
  }

  function render() {
    const found = matching(grid.tasks, place());
    const trials = found.reduce((sum, row) => sum + row.fits.filter(Boolean).length, 0);
    drawn = Math.max(drawn, batch());
    const search = h("input", {
      type: "search", value: place().search, oninput: (event) => choose("search", event.target.value),
      placeholder: "Search tasks and reasons", "aria-label": "Search",
    });
    const legend = Object.entries(OUTCOMES).map(([name, [mark, word]]) =>
      h("span", h(`span.cell.${name}`, mark), word));
    const about = [run.dataset, run.id, run.experiment && `in the experiment ${run.experiment.name}`];
    const element = h("",
      h("header",
        h("", h("h1", subject(run), " ", stateBadge(run)), quiet(about.filter(Boolean).join(" · "))),
        !run.retry && baselineChoice(runs, run)),
      retryNotice(run), runFigures(run),
      h(".controls", search, filterControls(run, grid.tasks, choose),
        h("span.quiet", { role: "status" }, `${count(trials)} of ${count(run.total)} trials`)),
      h(".results", causesPart(grid.failures, choose),
        h("", h(".grid", found.slice(0, drawn).map((row) => gridRow(run, row))),
          h("button.more", { onclick: showMore, hidden: drawn >= found.length }, "Show more"),
          h(".legend", legend, h("span", h("span.cell.pass.flagged", "✓"), run.audit ? "flagged or suspect" : "flagged")))));
    return { title: subject(run), crumbs: [ALL_RUNS], element };
  }

  return {
    async read(latest) {
      const found = findRun(latest, key);
      [runs, run, grid] = [latest, found, await current(found.version, "grid", key)];
    },
    render,
    mount: () => nearEnd.observe(main.querySelector(".more")),
    dispose: () => nearEnd.disconnect(),
    hints: [["/", "search"], ["← ↑ ↓ →", "move"], ["Enter", "open"]],
    keys: {
      "/": () => main.querySelector("input").focus(),
      ArrowDown: () => moveInGrid(1, 0),
      ArrowUp: () => moveInGrid(-1, 0),
      ArrowLeft: () => moveInGrid(0, -1),
      ArrowRight: () => moveInGrid(0, 1),
    },
  };
}
