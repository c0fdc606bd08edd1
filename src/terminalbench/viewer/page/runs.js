// The list of runs, and the figures at the head of one.

const subject = (run) => [run.agent, run.model].filter(Boolean).join(" · ");
const interval = (run) => (run.interval ? run.interval.map(percent).join(" to ") : "–");
const faults = (run) =>
  Object.entries(run.faults).map(([party, number]) => `${number} ${party}`).join(", ") || "none";

function scoreBar(run) {
  if (!run.interval) return h(".score");
  const [low, high] = run.interval;
  return h(
    ".score",
    { "aria-hidden": "true" },
    h("span.reach", { style: `left:${100 * low}%;width:${100 * (high - low)}%` }),
    h("span.point", { style: `left:${100 * run.accuracy}%` }),
  );
}

function runsView(runs) {
  const newestFirst = [...runs].sort((one, other) => other.created.localeCompare(one.created));
  const rows = newestFirst.map((run) => [
    [h("a", { href: link({ run: run.key }) }, subject(run)), h("small", `${run.dataset} · ${run.id}`)],
    [h("strong", percent(run.accuracy)), h("small", interval(run))],
    scoreBar(run),
    [`${count(run.finished)} of ${count(run.total)}`, run.live && h("small", badge("running"))],
    dollars(run.cost_usd),
    duration(run.seconds),
    faults(run),
  ]);
  const columns = ["Run", "#Score", "95% interval", "#Trials", "#Cost", "#Time", "Faults"];
  const note = "A score counts trials with a verdict. Its interval is for other tasks like these.";
  const body = runs.length ? [table(columns, rows), quiet(note)] : quiet("There is no run yet.");
  return { title: "Runs", element: h(".runs", h("h1", "Runs"), body) };
}

function figures(pairs) {
  const figure = ([name, value, note]) => h("", h("dt", name), h("dd", value, note && h("small", note)));
  return h("dl.figures", pairs.map(figure));
}

function runFigures(run) {
  const share = (whole) => `${count(run.passed)} of ${count(whole)}`;
  return figures([
    ["Score", percent(run.accuracy), `${share(run.evaluated)} with a verdict`],
    ["95% interval", interval(run), `across ${count(run.tasks)} tasks`],
    ["Of all trials", percent(run.accuracy_all), share(run.total)],
    ["Cost", dollars(run.cost_usd)],
    ["Time", duration(run.seconds), "of all trials together"],
    ["Faults", faults(run), run.flagged ? `${run.flagged} flagged` : ""],
  ]);
}
