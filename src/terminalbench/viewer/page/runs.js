// The list of runs, and the figures at the head of one.

const ALL_RUNS = ["Runs", "#runs"];
const lastGrid = new Map(); // Each run's filters, for the way back to it.

const subject = (run) => [run.agent, run.model].filter(Boolean).join(" · ");
const fullName = (run) => `${subject(run)} (${run.id})`;
const runLink = (run) => h("a", { href: link({ run: run.key }) }, subject(run));
const runCrumbs = (run) => [ALL_RUNS, [fullName(run), lastGrid.get(run.key) ?? link({ run: run.key })]];
const newestFirst = (runs) => runs.toSorted((one, other) => other.created.localeCompare(one.created));
const interval = (run) => (run.interval ? run.interval.map(percent).join(" to ") : "–");
const faults = (run) =>
  Object.entries(run.faults).map(([party, number]) => `${number} ${party}`).join(", ") || "none";

// An attempt of another run. It is a link if that run is shown here too.
function attemptElsewhere({ key, id, task, attempt, turn }) {
  const words = `${turn == null ? "" : `turn ${turn} of `}attempt ${attempt} at ${task}, in the run ${id}`;
  return key ? h("a", { href: link({ run: key, task, attempt, turn }) }, words) : words;
}

const retryNotice = ({ retry }) =>
  retry && h("p.finding.running", h("strong", "A retry, which is no score."), " It goes on from ", attemptElsewhere(retry), ".");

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

const runName = (run) => [runLink(run), h("small", `${run.dataset} · ${run.id}`)];

function retriesPart(retries) {
  const rows = retries.map((run) => [
    runName(run),
    attemptElsewhere(run.retry),
    [`${count(run.passed)} of ${count(run.total)}`, h("small", stateBadge(run))],
    dollars(run.cost_usd),
  ]);
  return h("section.retries", h("h2", "Retries, which are no scores"),
    table(["Run", "Goes on from", "#Passed", "#Cost"], rows, retries.map((run) => run.key)));
}

function runsTable(runs) {
  const rows = runs.map((run) => [
    runName(run),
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

// Each experiment's runs stand together.
function runGroups(runs) {
  const groups = Map.groupBy(runs, (run) => run.experiment?.key ?? "Other runs");
  return [...groups].map(([key, members]) => {
    const { experiment } = members[0];
    const costs = members.map((run) => run.cost_usd);
    const cost = costs.includes(null) ? null : costs.reduce((sum, each) => sum + each);
    const held = experiment?.runs > members.length ? `${members.length} of its ${experiment.runs} runs` : counted(members.length, "run");
    return h("section.scores", { "data-key": key },
      (groups.size > 1 || experiment) && h("h2", experiment ? `Experiment ${experiment.name}` : key),
      experiment && quiet(`${held}. Cost: ${dollars(cost)}`),
      runsTable(members));
  });
}

function runsView() {
  let runs;
  const note = "A score counts trials with a verdict. Its interval is for other tasks like these.";
  return {
    read: (latest) => (runs = newestFirst(latest)),
    render() {
      const { scored = [], retries } = Object.groupBy(runs, (run) => (run.retry ? "retries" : "scored"));
      const element = h("", h("h1", "Runs"), runGroups(scored),
        scored.length > 0 && quiet(note), retries && retriesPart(retries), !runs.length && quiet("There is no run yet."));
      return { title: "Runs", crumbs: [], element };
    },
  };
}

function runFigures(run) {
  const share = (part, whole) => `${count(part)} of ${count(whole)}`;
  const mean = (name, [value, trials]) => [name, amount(value), `of ${counted(trials, "trial")}`];
  const scores = () => [
    ["Score", score(run), `${share(run.passed, run.evaluated)} with a verdict`],
    ["95% interval", interval(run), `across ${counted(run.evaluated_tasks, "task")}`],
    ["Of all trials", percent(run.accuracy_all), share(run.passed, run.total)],
    run.raw_passed !== run.passed && ["Raw score", percent(run.raw_passed / run.evaluated), "by the tests alone"],
    run.above_zero !== run.passed &&
      ["Reward above 0", percent(run.above_zero / run.total), `${share(run.above_zero, run.total)}, as leaderboards count`],
    run.reward ? mean("Mean reward", run.reward) : ["Mean reward", "–"],
    ...Object.entries(run.named).map(([name, value]) => mean(`Mean of ${name}`, value)),
  ];
  return figures([
    ...(run.retry ? [["Passed", share(run.passed, run.total), "after that turn"]] : scores()),
    ["Cost", dollars(run.cost_usd)],
    ["Time", duration(run.seconds), `of ${counted(run.finished, "finished trial")}`],
    ["Faults", faults(run), run.flagged ? `${run.flagged} flagged` : ""],
    run.taken_over > 0 && ["From other runs", count(run.taken_over), "their cost and time are included"],
    auditFigure(run),
  ]);
}
