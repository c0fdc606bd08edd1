// The turns of one attempt, or of two in step, with their replays. Each follows the other.

const TURN_NAMES = ["turn", "beside_turn"]; // In the address, for each side.
const NEWEST = "newest";

function turnFacts(trial, turn) {
  const { model_seconds: asked, terminal_seconds: ran } = turn;
  const unknown = trial.outcome === "running" ? "under way" : "its end was not recorded";
  return [
    turn.replayed && "replayed",
    ran == null ? unknown : duration(asked + ran),
    turn.timed_out && "the time ran out",
    turn.completion_tokens && counted(turn.completion_tokens, "token"),
  ].filter(Boolean).join(" · ");
}

function asideCard({ source, message }) {
  const label = { user: "Prompt", system: "System", agent: "Earlier reply" }[source];
  return h("details.aside", h("summary", label, h("span.quiet", message.slice(0, 200))), h("pre", message));
}

function turnCard(trial, turn, isCurrent, onclick) {
  const screen = (text) => text && h("pre.screen", { tabindex: 0 }, withoutEscapes(text));
  const call = ({ name, text, result }) => [
    name === "keys" ? h("pre.keys", visibleKeys(text) || "(waits)") : h("pre.keys", h("strong", name), text && `\n${text}`),
    screen(result),
  ];
  return h("article.turn", { "aria-current": isCurrent && "step" },
    h("button", { onclick },
      h("strong", `Turn ${turn.number}${turn.conversation ? ` (${turn.conversation})` : ""}`),
      h("span.quiet", turnFacts(trial, turn))),
    trial.audit?.findings.some((finding) => finding.turn === turn.number) && h("span.badge.error", "suspect"),
    turn.reasoning && h("p.prose.reasoning", turn.reasoning),
    turn.message && h("p.prose", turn.message),
    turn.calls.map(call),
    screen(turn.screen));
}

// Each turn with the prompts that came before it. What follows the last is a group of its own.
function grouped(trial) {
  const groups = [[]];
  for (const turn of trial?.turns ?? []) {
    groups.at(-1).push(turn);
    if (turn.number) groups.push([]);
  }
  return groups.filter((group) => group.length);
}

// The first turn in which two attempts do different things, or 0 if there is none so far.
function partingTurn(trials) {
  if (trials.length < 2 || !trials.every(Boolean)) return 0;
  const actions = trials.map((trial) =>
    ownTurns(trial).map((turn) => JSON.stringify(turn.calls.map(({ name, text }) => [name, text]))));
  const longer = actions[0].length > actions[1].length ? 0 : 1, shorter = 1 - longer;
  const index = actions[longer].findIndex((action, at) => action !== actions[shorter][at]);
  return index === actions[shorter].length && trials[shorter].outcome === "running" ? 0 : index + 1;
}

function turnsPanel(sideCount) {
  const sides = [...Array(sideCount).keys()];
  const replays = sides.map((side) => replay((number) => number !== current[side] && mark(side, number)));
  const current = sides.map(() => 0);
  const shown = (selector) => main.querySelector(`.replay ${selector}`);
  let trials, labels;

  function scrollToTurn(number) {
    const row = shown(`.step[data-key="${number}"]`), card = row?.querySelector(".turn");
    if (card) row.parentNode.scrollTop = (sideCount > 1 ? row : card).offsetTop - 8;
  }

  function mark(side, number, inAddress = number) {
    current[side] = number;
    notePlace({ [TURN_NAMES[side]]: inAddress });
    patch(shown("").parentNode, render());
    scrollToTurn(number);
  }

  function select(side, number, inAddress) {
    if (!ownTurns(trials[side])[number - 1]) return;
    mark(side, number, inAddress);
    return replays[side].showTurn(number);
  }

  const showNewest = (side) => select(side, ownTurns(trials[side]).length, NEWEST);
  const isFollowing = (side) => place()[TURN_NAMES[side]] === NEWEST;

  function screenPart(side) {
    const trial = trials[side], turns = ownTurns(trial).length, holder = h(".holder", { "data-kept": "" });
    const follow = trial?.outcome === "running" && !embedded && h("button.follow", {
      "aria-pressed": `${isFollowing(side)}`,
      onclick: () => (isFollowing(side) ? mark(side, current[side]) : showNewest(side)),
    }, "Follow the newest turn");
    const at = current[side] > 0 && `turn ${current[side]} of ${turns}`;
    const caption = h("p.caption", h("span.quiet", [labels[side], at].filter(Boolean).join(", ")), follow);
    let screen = holder;
    if (!trial?.cast) screen = quiet("Nothing was shown in a terminal.");
    else if (turns && !markedTurns(trial).length) screen = h("details", h("summary", "What the agent's program printed"), holder);
    const command = trial?.retry_command && current[side] > 0 &&
      h("p.command", h("span.quiet", "To go on from this turn: "), h("code", `${trial.retry_command} --turn ${current[side]}`));
    return h(".side", { "data-key": side }, caption, screen, command);
  }

  function render() {
    const groups = trials.map(grouped), parting = partingTurn(trials);
    const card = (side) => (turn) => turn.number
      ? turnCard(trials[side], turn, turn.number === current[side], () => select(side, turn.number))
      : asideCard(turn);
    const rows = Array.from({ length: Math.max(...groups.map((own) => own.length)) }, (_, index) =>
      h(".step", { "data-key": index + 1 },
        index + 1 === parting && h("p.parting", `They part here, at turn ${parting}`),
        sides.map((side) => h("", groups[side][index]?.map(card(side))))));
    const areAlike = sideCount > 1 && !parting && trials.every((trial) => ownTurns(trial).length);
    const isBeside = sideCount === 1 && markedTurns(trials[0]).length;
    return h("section.both", { "data-key": "turns" }, h("h2", "Turns"),
      areAlike && quiet("Both do the same in every turn."),
      h(`.replay${isBeside ? ".beside" : ""}`, h(".screens", sides.map(screenPart)), h(".turns", rows)));
  }

  async function mount() {
    // A side is set to a turn once. After that only the reader moves it, unless they ask to follow.
    const moves = sides.toReversed().map((side) => {
      const last = ownTurns(trials[side]).length, wanted = place()[TURN_NAMES[side]];
      if (isFollowing(side)) return current[side] !== last && showNewest(side);
      const number = Math.min(+wanted || partingTurn(trials) || last, last);
      return (!current[side] || current[side] > last) && select(side, number, wanted ?? "");
    });
    await Promise.all([...moves, ...sides.map((side) =>
      trials[side]?.cast && replays[side].mount(shown(`.side[data-key="${side}"] .holder`), trials[side], current[side]))]);
  }

  return {
    render(latest, names) {
      [trials, labels] = [latest, names];
      return render();
    },
    mount,
    goTo(side, number) {
      select(side, number);
      shown(".turns").scrollIntoView({ block: "center" });
    },
    isBehind: () => sides.some((side) => replays[side].isBehind(trials[side])),
    step: (by) => sides.toReversed().forEach((side) => select(side, current[side] + by)),
    toggle: () => replays.forEach((each) => each.toggle()),
    dispose: () => replays.forEach((each) => each.dispose()),
  };
}
