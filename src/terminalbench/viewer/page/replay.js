// The recording of one attempt's terminal. It can be set to a turn, and says which turn it is in.

const FOLLOWING_MS = 150;

const ownTurns = (trial) => trial?.turns.filter((turn) => turn.number) ?? [];
// A program in the sandbox runs its commands by itself, so no turn is marked in what it printed.
const markedTurns = (trial) => ownTurns(trial).filter((turn) => turn.at != null);

function replay(onTurn) {
  const element = h(".player");
  const following = setInterval(follow, FOLLOWING_MS);
  let player, cast, marked = [], turn, movedTo, seenAt, seeking = 0, isPlaying = false;

  // The screen that the agent saw after a turn is the one just before its next.
  async function seek() {
    const next = marked.find((each) => each.number > turn);
    seeking++;
    try {
      await player.seek(movedTo ?? (next ? Math.max(0, next.at - 0.0001) : "100%"));
      seenAt = await player.getCurrentTime();
    } finally {
      seeking--;
    }
  }

  async function follow() {
    const at = await player?.getCurrentTime();
    if (seeking || at === seenAt) return;
    movedTo = seenAt = at;
    if (marked.length) onTurn((marked.findLast((each) => each.at <= at) ?? marked[0]).number);
  }

  // A player cannot take more of a recording, so a new one is made ready behind it.
  async function replacePlayer() {
    const [earlier, earlierStage] = [player, element.lastChild];
    const { width } = JSON.parse(cast.slice(0, cast.indexOf("\n")));
    const stage = element.appendChild(h(".stage", { style: `--columns:${+width}` }));
    player = AsciinemaPlayer.create({ data: cast }, stage, {
      preload: true, controls: true, fit: "width", cursorMode: "steady", terminalFontFamily: "var(--mono)",
      markers: marked.map((each) => [each.at, `Turn ${each.number}`]),
    });
    for (const name of ["playing", "pause", "ended"]) {
      player.addEventListener(name, () => (isPlaying = name === "playing"));
    }
    await seek();
    const hadFocus = earlierStage?.contains(document.activeElement);
    earlier?.dispose();
    earlierStage?.remove();
    if (hadFocus) stage.firstChild?.focus({ preventScroll: true });
  }

  return {
    // The player measures its place, so `holder` must be in the page.
    async mount(holder, trial, number) {
      if (element.parentNode !== holder) holder.append(element);
      turn ??= number;
      if (trial.cast === cast || isPlaying || document.fullscreenElement) return;
      [cast, marked] = [trial.cast, markedTurns(trial)];
      await replacePlayer();
    },
    async showTurn(number) {
      [turn, movedTo] = [number, null];
      if (marked.length) await seek();
    },
    isBehind: (trial) => Boolean(trial?.cast) && trial.cast !== cast,
    toggle: () => (isPlaying ? player?.pause() : player?.play()),
    dispose() {
      clearInterval(following);
      player?.dispose();
    },
  };
}
