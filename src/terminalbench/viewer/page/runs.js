// The list of runs, and the figures at the head of one.

const subject = (run) => [run.agent, run.model].filter(Boolean).join(" · ");
const newestFirst = (runs) => runs.toSorted((one, other) => other.created.localeCompare(one.created));
const interval = (run) => (run.interval ? run.interval.map(percent).join(" to ") : "–");
const faults = (run) =>
  Object.entries(run.faults).map(([party, number]) => `${number} ${party}`).join(", ") || "none";

function stateBadge(run) {
  if (run.live) return badge("running");
  if (run.finished < run.total) return h("span.badge.error", "incomplete");
  return run.errors > 0 && h("span.badge.error", `${count(run.errors)} with no verdict`);
}

// Only a score over every planned trial is set in bold.
function score(run) {
  if (run.accuracy == null) return h("span.partial", "no verdict");
  return run.errors ? h("span.partial", `${percent(run.accuracy)} (partial)`) : h("strong", percent(run.accuracy));
}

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

function runsTable(runs) {
  const rows = runs.map((run) => [
    [h("a", { href: link({ run: run.key }) }, subject(run)), h("small", `${run.dataset} · ${run.id}`)],
    [score(run), h("small", interval(run))],
    scoreBar(run),
    [`${count(run.finished)} of ${count(run.total)}`, h("small", stateBadge(run))],
    dollars(run.cost_usd),
    duration(run.seconds),
    faults(run),
  ]);
  const columns = ["Run", "#Score", "95% interval", "#Trials", "#Cost", "#Time", "Faults"];
  return table(columns, rows, runs.map((run) => run.key));
}

function runsView() {
  let runs;
  const note = "A score counts trials with a verdict. Its interval is for other tasks like these.";
  return {
    read: (latest) => (runs = newestFirst(latest)),
    render: () => ({
      title: "Runs",
      crumbs: [],
      element: h(".runs", h("h1", "Runs"), runs.length ? [runsTable(runs), quiet(note)] : quiet("There is no run yet.")),
    }),
  };
}

function runFigures(run) {
  const share = (part, whole) => `${count(part)} of ${count(whole)}`;
  const mean = (name, [value, trials]) => [name, amount(value), `of ${counted(trials, "trial")}`];
  return figures([
    ["Score", score(run), `${share(run.passed, run.evaluated)} with a verdict`],
    ["95% interval", interval(run), `across ${counted(run.evaluated_tasks, "task")}`],
    ["Of all trials", percent(run.accuracy_all), share(run.passed, run.total)],
    run.raw_passed !== run.passed && ["Raw score", percent(run.raw_passed / run.evaluated), "by the tests alone"],
    run.above_zero !== run.passed &&
      ["Reward above 0", percent(run.above_zero / run.total), `${share(run.above_zero, run.total)}, as leaderboards count`],
    run.reward ? mean("Mean reward", run.reward) : ["Mean reward", "–"],
    ...Object.entries(run.named).map(([name, value]) => mean(`Mean of ${name}`, value)),
    ["Cost", dollars(run.cost_usd)],
    ["Time", duration(run.seconds), `of ${counted(run.finished, "finished trial")}`],
    ["Faults", faults(run), run.flagged ? `${run.flagged} flagged` : ""],
  ]);
}
