// One attempt, or two at one task side by side.

const OPEN_DIFFS = 8;
const TEST_STATES = {
  failed: ["fail", "✕"], skipped: ["waiting", "–"], "expected to fail": ["waiting", "–"], passed: ["pass", "✓"],
};

function verdictPart(trial) {
  const { metrics } = trial;
  const earlier = trial.earlier_faults.filter(Boolean).map(
    ({ party, message }) => `An earlier try met a fault of the ${party}: ${message}`);
  const flags = (trial.flags ?? []).slice(2).map((flag) => `flagged: ${flag.message}`);
  const named = Object.entries(trial.rewards ?? {}).filter(([name]) => name !== "reward").slice(0, 20);
  return h("",
    [...trial.reasons, ...flags].map((text) => h(`p.finding.${trial.outcome}`, text)),
    [...earlier, ...(trial.conditions?.notes ?? []).slice(0, 10)].map(quiet),
    metrics && figures([
      ["Reward", trial.reward == null ? "none" : `${trial.reward}`],
      ...named.map(([name, value]) => [name, amount(value), "a named reward"]),
      ["Agent stopped", trial.stop_reason.replaceAll("_", " ")],
      ["Turns", count(metrics.turns)],
      ["Tokens", count(metrics.prompt_tokens + metrics.completion_tokens)],
      ["Cost", dollars(metrics.cost_usd)],
    ]));
}

function testsPart(trial) {
  const tally = [...Map.groupBy(trial.tests, (test) => test.state)].map(([state, all]) => `${count(all.length)} ${state}`);
  const item = ({ name, state }) => {
    const [kind, mark] = TEST_STATES[state];
    return h("li", h(`span.cell.${kind}`, { "aria-label": state }, mark), name, kind === "waiting" && h("span.quiet", state));
  };
  const output = h("pre.screen.tall", { tabindex: 0 }, withoutEscapes(trial.output));
  const isTelling = trial.outcome !== "pass" || !trial.tests.length;
  return section(tally.length ? `Tests: ${tally.join(", ")}` : "Tests",
    h("ul.tests", trial.tests.map(item)),
    trial.output
      ? h("details", { open: isTelling }, h("summary", "Their output"), output)
      : quiet(trial.reward == null ? "They have given no verdict." : "They printed nothing."));
}

function fileCard(file, isOpen) {
  const kinds = { "+": ".added", "-": ".deleted", "@": ".hunk" };
  const label = [h(`span.kind.${file.kind}`, file.kind), h("code", file.path),
    file.flagged && h("span.badge.error", "flagged"), file.note && h("span.quiet", file.note)];
  if (!file.diff.length) return h(".file", label);
  const fill = ({ lastChild: lines }) =>
    lines.firstChild || lines.append(...file.diff.map((line) => h(`span${kinds[line[0]] ?? ""}`, line)));
  const card = h("details.file", { open: isOpen, ontoggle: (event) => fill(event.target), "data-key": file.path },
    h("summary", label), h("pre.diff", { tabindex: 0, "data-kept": "" }));
  if (isOpen) fill(card);
  return card;
}

function changesPart({ changes, outcome, folder }) {
  if (!changes) return section("Files changed", quiet(
    outcome === "running" ? "They are recorded when the agent stops." : "They were not recorded."));
  const { files, total, complete } = changes;
  const [own, minor] = [false, true].map((wanted) => files.filter((file) => file.minor === wanted));
  const unlisted = total - files.length;
  return section(`Files changed: ${complete ? "" : "at least "}${count(total)}`,
    h("", { "data-key": `${folder} ${outcome === "running"}` },
      own.map((file, index) => fileCard(file, index < OPEN_DIFFS)),
      total > own.length && h("details",
        h("summary", `${count(total - own.length)} more, such as folders, logs and packages`),
        minor.map((file) => fileCard(file, false)),
        unlisted > 0 && quiet(`${count(unlisted)} more are in changes.json.`))));
}

function costsPart({ metrics, turns }) {
  if (!metrics) return h("");
  const { start, setup, agent, verifier } = metrics.seconds;
  const [asking, running] = ["model_seconds", "terminal_seconds"].map((name) =>
    turns.reduce((total, turn) => total + turn[name], 0));
  const working = asking
    ? [["Waiting for the model", asking], ["Running commands", running], ["Outside the turns", agent - asking - running]]
    : [["Agent", agent]];
  const times = [["Starting", start], ["Set-up", setup], ...working, ["Tests", verifier]];
  const tokens = [["Read, not cached", metrics.prompt_tokens - metrics.cached_tokens],
    ["Read from the cache", metrics.cached_tokens], ["Written", metrics.completion_tokens]];
  const byTurn = turns.filter((turn) => turn.prompt_tokens).map((turn) =>
    [`Turn ${turn.number}`, turn.prompt_tokens + turn.completion_tokens]);
  const bars = (pairs, format) => {
    const longest = Math.max(...pairs.map(([, value]) => value));
    return h(".bars", pairs.filter(([, value]) => value >= 0.005).map(([label, value]) => [
      h("span", label), h("span", h("span.bar", { style: `width:${(100 * value) / longest}%` })),
      h("span.number", format(value))]));
  };
  return section("Time and tokens", bars(times, duration), bars(tokens, count),
    byTurn.length > 1 && h("details", h("summary", "Tokens by turn"), bars(byTurn, count)));
}

// The run's own attempts come first, then those of the dataset's other runs, newest first.
function comparisonChoice(runs, run, attempts, wanted) {
  const alone = { run: run.key, task: wanted.task, attempt: wanted.attempt };
  const others = runs.filter((each) => each !== run && each.dataset === run.dataset && attempts[each.key]);
  const groups = [run, ...newestFirst(others)].map((its) => {
    const from = its === run ? undefined : its.key;
    const options = attempts[its.key].map(({ outcome }, index) => {
      const beside = `${index + 1}`;
      return outcome !== "waiting" && (from || beside !== wanted.attempt) &&
        option(link({ ...alone, beside, from }), `Attempt ${beside}: ${OUTCOMES[outcome][1]}`,
          wanted.beside === beside && wanted.from === from);
    });
    const label = from ? fullName(its) : "This run";
    return options.some(Boolean) && h("optgroup", { label, "data-key": its.key }, options);
  });
  const onchange = (event) => (location.hash = event.target.value);
  return h("select.choice", { "aria-label": "Compare with", disabled: !groups.some(Boolean), onchange },
    option(link(alone), "Compare with…"), groups);
}

function sideParts({ run, cell, trial, source }, label, goToTurn) {
  const title = h("h2.side", `${label} `, badge(trial?.outcome ?? cell.outcome));
  const absent = cell.outcome === "waiting" ? "It has not begun." : "There was no room for it in this file.";
  if (!trial) return [h("", title, quiet(absent)), h(""), h(""), h(""), h("")];
  const origin = trial.origin && h("p.quiet", "Taken over from ", attemptElsewhere({ ...trial.origin, key: source?.key }), ".");
  return [h("", title, retryNotice(run), origin, verdictPart(trial)),
    auditPart(trial, goToTurn), testsPart(trial), changesPart(trial), costsPart(trial)];
}

function trialView({ run: key, task, attempt = "1", beside, from }) {
  const named = [[key, attempt], ...(beside ? [[from ?? key, beside]] : [])];
  const current = loader();
  let runs, attempts, sides, panel;

  async function read(latest) {
    const all = (await current(latest.map((each) => each.version).join(), "attempts", task)) ?? {};
    const found = await Promise.all(named.map(async ([its, number]) => {
      const run = findRun(latest, its), cell = all[its]?.[number - 1];
      if (!cell) throw new Error(`The run ${run.id} has no attempt ${number} at the task ${task}.`);
      // While a run goes on, the end of another attempt is no reason to load this one again.
      const version = cell.outcome === "running" ? Date.now() : run.live ? JSON.stringify(cell) : run.version;
      const trial = await current(version, "trial", its, task, number);
      const source = trial?.origin?.uid && latest.find((each) => each.uid === trial.origin.uid);
      return { run, number, cell, trial, source };
    }));
    [runs, attempts, sides] = [latest, all, found];
  }

  function render() {
    const [{ run }] = sides, trials = sides.map((side) => side.trial);
    const labels = sides.map((side) =>
      from ? `${fullName(side.run)}, attempt ${side.number}` : `Attempt ${side.number}`);
    const columns = sides.map((side, index) => sideParts(side, labels[index], (turn) => panel.goTo(index, turn)));
    const [verdicts, audits, tests, changes, costs] = columns[0].map((_, row) => columns.map((parts) => parts[row]));
    const instruction = trials.find(Boolean)?.instruction;
    const cells = attempts[key].map((cell, index) => cellLink(run, task, index + 1, cell));
    cells[attempt - 1].setAttribute("aria-current", "page");
    panel ??= turnsPanel(sides.length);
    const element = h("", h("h1", task),
      h(".controls", h(".cells", cells), comparisonChoice(runs, run, attempts, { task, attempt, beside, from })),
      h(beside ? ".pair" : "", verdicts, audits,
        instruction && h("section.both", h("h2", "Instruction"), h("p.prose.instruction", instruction)),
        tests, panel.render(trials, labels), changes, costs));
    return { title: task, crumbs: runCrumbs(run), element };
  }

  const goTo = (number) => main.querySelectorAll(".controls .cell")[number - 1]?.click();
  return {
    read,
    render,
    mount: () => panel.mount(),
    isLive: () => sides.some((side) => side.cell.outcome === "running") || panel.isBehind(),
    dispose: () => panel?.dispose(),
    hints: [["j k", "next and previous turn"], ["p", "play"], ["] [", "next and previous attempt"]],
    keys: {
      j: () => panel.step(1),
      k: () => panel.step(-1),
      p: () => panel.toggle(),
      "]": () => goTo(+attempt + 1),
      "[": () => goTo(attempt - 1),
    },
  };
}
