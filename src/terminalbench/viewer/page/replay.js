// An attempt's turns, and the recording of its terminal. Each follows the other.

const FOLLOWING_MS = 150;

function turnCard(turn, select) {
  if (turn.source !== "agent") {
    const label = turn.source === "user" ? "Prompt" : "Note";
    return h("details.aside", h("summary", label, h("span.quiet", turn.message.slice(0, 200))),
      h("pre", turn.message));
  }
  const tokens = turn.completion_tokens && `${count(turn.completion_tokens)} tokens`;
  const facts = [duration(turn.model_seconds + turn.terminal_seconds), tokens].filter(Boolean);
  const call = ({ name, text }) =>
    name === "keys"
      ? h("pre.keys", visibleKeys(text) || "(waits)")
      : h("pre.keys", h("strong", name), text && `\n${text}`);
  return h("article.turn", { "data-turn": turn.number },
    h("button", { click: () => select(turn.number) },
      h("strong", `Turn ${turn.number}${turn.conversation ? ` (${turn.conversation})` : ""}`), h("span.quiet", facts.join(" · "))),
    turn.reasoning && h("p.prose.reasoning", turn.reasoning),
    turn.message && h("p.prose", turn.message),
    turn.calls.map(call),
    turn.screen && h("pre.screen", { tabindex: 0 }, turn.screen));
}

function replay(trial, onSelect) {
  const acted = trial.turns.filter((turn) => turn.number);
  const list = h(".turns", trial.turns.map((turn) => turnCard(turn, select)));
  const screen = h(".player");
  let player, following, seenAt, isPlaying = false, current = 0;

  function mark(number) {
    if (number === current) return;
    current = number;
    list.querySelector("[aria-current]")?.removeAttribute("aria-current");
    const card = list.querySelector(`[data-turn="${number}"]`);
    card?.setAttribute("aria-current", "step");
    if (card) list.scrollTop = card.offsetTop - 8;
    onSelect(number);
  }

  // The screen that the agent saw after a turn is the one just before its next.
  async function select(number) {
    if (!acted[number - 1]) return;
    mark(number);
    seenAt = null;
    const next = acted[number];
    await player?.seek(next ? Math.max(acted[number - 1].at, next.at - 0.0001) : "100%");
    seenAt = await player?.getCurrentTime();
  }

  async function follow() {
    const at = await player.getCurrentTime();
    if (seenAt == null || at === seenAt) return;
    seenAt = at;
    mark(acted.findLast((turn) => turn.at <= at)?.number ?? 0);
  }

  return {
    element: h(".replay", list, trial.cast ? screen : quiet("Nothing was shown in a terminal.")),
    isPlaying: () => isPlaying,
    step: (by) => select(current + by),
    toggle: () => (isPlaying ? player?.pause() : player?.play()),
    // The player measures its place, so this comes once that is in the page.
    async mount(wanted) {
      if (trial.cast) {
        player = AsciinemaPlayer.create({ data: trial.cast }, screen, {
          preload: true, controls: true, fit: "width", terminalFontFamily: "var(--mono)",
          markers: acted.map((turn) => [turn.at, `Turn ${turn.number}`]),
        });
        for (const name of ["playing", "pause", "ended"]) {
          player.addEventListener(name, () => (isPlaying = name === "playing"));
        }
        following = setInterval(follow, FOLLOWING_MS);
        seenAt = 0;
      }
      await (acted.length ? select(Math.min(wanted || acted.length, acted.length)) : player?.seek("100%"));
    },
    dispose() {
      clearInterval(following);
      player?.dispose();
    },
  };
}
