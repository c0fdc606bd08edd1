// One attempt, or two at one task side by side.

const OPEN_DIFFS = 8;
const PHASES = { start: "Starting", setup: "Set-up", agent: "Agent", verifier: "Tests" };

function verdictPart(trial) {
  const { metrics } = trial;
  const earlier = trial.earlier_faults.filter(Boolean).map(
    ({ party, message }) => `An earlier try met a fault of the ${party}: ${message}`);
  const flags = (trial.flags ?? []).slice(2).map((flag) => `flagged: ${flag.message}`);
  return h("",
    [...trial.reasons, ...flags].map((text) => h(`p.finding.${trial.outcome}`, text)),
    earlier.map(quiet),
    metrics && figures([
      ["Reward", `${trial.reward ?? "none"}`],
      ["Agent stopped", trial.stop_reason.replaceAll("_", " ")],
      ["Turns", count(metrics.turns)],
      ["Tokens", count(metrics.prompt_tokens + metrics.completion_tokens)],
      ["Cost", dollars(metrics.cost_usd)],
    ]));
}

function testsPart(trial) {
  const failed = trial.tests.filter((test) => !test.passed).length;
  const item = ({ name, passed }) =>
    h("li", h(`span.cell.${passed ? "pass" : "fail"}`, { "aria-label": passed ? "passed" : "failed" },
      passed ? "✓" : "✕"), name);
  const output = h("pre.screen.tall", { tabindex: 0 }, withoutEscapes(trial.output));
  const isTelling = trial.outcome !== "pass" || !trial.tests.length;
  return section(trial.tests.length ? `Tests: ${failed} of ${trial.tests.length} failed` : "Tests",
    h("ul.tests", trial.tests.map(item)),
    trial.output
      ? h("details", { open: isTelling }, h("summary", "Their output"), output)
      : quiet(trial.reward == null ? "They have given no verdict." : "They printed nothing."));
}

function fileCard(file, isOpen) {
  const kinds = { "+": ".added", "-": ".deleted", "@": ".hunk" };
  const label = [h(`span.kind.${file.kind}`, file.kind), h("code", file.path),
    file.note && h("span.quiet", file.note)];
  if (!file.diff.length) return h(".file", label);
  const lines = h("pre.diff", { tabindex: 0 });
  const fill = () =>
    lines.firstChild || lines.append(...file.diff.map((line) => h(`span${kinds[line[0]] ?? ""}`, line)));
  if (isOpen) fill();
  return h("details.file", { open: isOpen, toggle: fill }, h("summary", label), lines);
}

function changesPart({ changes: { files, total } }) {
  const [main, minor] = [false, true].map((wanted) => files.filter((file) => file.minor === wanted));
  const unlisted = total - files.length;
  return section(`Files changed: ${count(total)}`,
    main.map((file, index) => fileCard(file, index < OPEN_DIFFS)),
    total > main.length && h("details",
      h("summary", `${count(total - main.length)} more, such as folders, logs and packages`),
      minor.map((file) => fileCard(file, false)),
      unlisted > 0 && quiet(`${count(unlisted)} more are in changes.json.`)));
}

function costsPart({ metrics, turns }) {
  if (!metrics) return h("");
  const sum = (name) => turns.reduce((total, turn) => total + turn[name], 0);
  const times = Object.entries(PHASES).flatMap(([name, label]) =>
    name === "agent" && sum("model_seconds")
      ? [["Waiting for the model", sum("model_seconds")],
         ["In the terminal", Math.max(0, metrics.seconds.agent - sum("model_seconds"))]]
      : [[label, metrics.seconds[name]]]);
  const tokens = [["Read, not cached", metrics.prompt_tokens - metrics.cached_tokens],
    ["Read from the cache", metrics.cached_tokens], ["Written", metrics.completion_tokens]];
  const byTurn = turns.filter((turn) => turn.prompt_tokens).map((turn) =>
    [`Turn ${turn.number}`, turn.prompt_tokens + turn.completion_tokens]);
  const bars = (pairs, format) => {
    const longest = Math.max(...pairs.map(([, value]) => value));
    return h(".bars", pairs.filter(([, value]) => value > 0).map(([label, value]) => [
      h("span", label), h("span", h("span.bar", { style: `width:${(100 * value) / longest}%` })),
      h("span.number", format(value))]));
  };
  return section("Time and tokens", bars(times, duration), bars(tokens, count),
    byTurn.length > 1 && h("details", h("summary", "Tokens by turn"), bars(byTurn, count)));
}

async function comparisonChoice(runs, run, task, attempt) {
  const wanted = place();
  const options = [];
  for (const other of runs.filter((each) => each.dataset === run.dataset).slice(-20)) {
    const cells = (await load("grid", other.key)).find((each) => each.id === task)?.cells ?? [];
    cells.forEach(({ outcome }, index) => {
      const isOwn = other.key === run.key, beside = `${index + 1}`, from = isOwn ? "" : other.key;
      if (outcome === "waiting" || (isOwn && beside === attempt)) return;
      const name = isOwn ? "Attempt" : `${subject(other)} (${other.id}), attempt`;
      options[isOwn ? "unshift" : "push"](h("option",
        { value: link({ run: run.key, task, attempt, beside, from }),
          selected: wanted.beside === beside && (wanted.from ?? "") === from },
        `${name} ${beside}: ${OUTCOMES[outcome][1]}`));
    });
  }
  const alone = h("option", { value: link({ run: run.key, task, attempt }) }, "Compare with…");
  const go = (event) => (location.hash = event.target.value);
  return h("select", { "aria-label": "Compare with", disabled: !options.length, change: go }, alone, options);
}

async function trialView(runs, run, { task, attempt = "1", beside, from }) {
  const other = runs.find((each) => each.key === from) ?? run;
  const sides = [[run, attempt], ...(beside ? [[other, beside]] : [])];
  const cells = (await load("grid", run.key)).find((each) => each.id === task)?.cells;
  if (!cells) throw new Error(`This run has no task ${task}.`);
  const body = h(beside ? ".pair" : "");
  let trials, replays = [], shown;

  function draw() {
    replays.forEach((each) => each?.dispose());
    const noteTurn = (turn) => notePlace({ turn: trials[0].outcome === "running" ? "" : turn });
    replays = trials.map((trial, side) => trial && replay(trial, side ? () => {} : noteTurn));
    const instruction = trials.find(Boolean)?.instruction;
    const columns = trials.map((trial, side) => {
      const [its, number] = sides[side];
      const title = h("h2.side", `${other === run ? "Attempt" : `${subject(its)}, attempt`} ${number} `,
        badge(trial?.outcome ?? "waiting"));
      const absent = embedded ? "It is not in this file." : "It has not begun.";
      if (!trial) return [h("", title, quiet(absent)), h(""), h(""), h(""), h("")];
      return [h("", title, verdictPart(trial)), testsPart(trial),
        section("Turns", replays[side].element), changesPart(trial), costsPart(trial)];
    });
    const told = instruction && h("section.both", h("h2", "Instruction"), h("p.prose.instruction", instruction));
    const [first, ...rest] = columns[0].map((_, row) => columns.map((parts) => parts[row]));
    body.replaceChildren(...[first, told, rest].flat(2).filter(Boolean));
  }

  const mount = () => Promise.all(replays.map((each, side) => each?.mount(side ? 0 : +place().turn)));

  async function fetchTrials() {
    const latest = await Promise.all(sides.map(([its, number]) => load("trial", its.key, task, number)));
    const text = JSON.stringify(latest), isNew = text !== shown;
    [trials, shown] = [latest, text];
    return isNew;
  }

  async function update() {
    const isOver = trials.every((trial) => trial && trial.outcome !== "running");
    if (isOver || replays.some((each) => each?.isPlaying()) || !(await fetchTrials())) return;
    draw();
    await mount();
  }

  await fetchTrials();
  draw();
  const attempts = cells.map((cell, index) => cellLink(run, task, index + 1, cell));
  attempts[attempt - 1]?.setAttribute("aria-current", "page");
  const goTo = (number) => attempts[number - 1]?.click();
  return {
    title: task,
    element: h("", h("h1", task),
      h(".controls", h(".cells", attempts), await comparisonChoice(runs, run, task, attempt)), body),
    mount,
    update,
    dispose: () => replays.forEach((each) => each?.dispose()),
    hints: [["j k", "next and previous turn"], ["p", "play"], ["] [", "next and previous attempt"]],
    keys: {
      j: () => replays.forEach((each) => each?.step(1)),
      k: () => replays.forEach((each) => each?.step(-1)),
      p: () => replays.forEach((each) => each?.toggle()),
      "]": () => goTo(+attempt + 1),
      "[": () => goTo(attempt - 1),
    },
  };
}
