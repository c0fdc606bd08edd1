// Two runs, as `tbench compare` has them.

const TONES = { good: "pass", bad: "fail", even: "waiting", caution: "error" };

function tableBlock({ head, rows, text_columns }) {
  const cell = (value) => {
    const [text, note, isStrong] = typeof value === "string" ? [value] : value;
    return [isStrong ? h("strong", text) : text, note && h("small", note)];
  };
  return table(head.map((name, index) => (index < text_columns ? name : `#${name}`)), rows.map((row) => row.map(cell)));
}

const BLOCKS = {
  Heading: ({ text, level }) => level > 1 && h("h2", text),
  Paragraph: ({ text, lead, tone }) => h(tone ? `p.finding.${TONES[tone]}` : "p", lead && h("strong", `${lead} `), text),
  Bullets: ({ items }) => h("ul", items.map((item) => h("li", item))),
  Table: tableBlock,
};

function baselineChoice(runs, run) {
  const { against } = place();
  const others = newestFirst(runs.filter((each) => each !== run && each.dataset === run.dataset && !each.retry));
  const onchange = (event) => (location.hash = link({ run: run.key, against: event.target.value }));
  return h("select.choice", { "aria-label": "Compare with", disabled: !others.length, onchange },
    option("", "Compare with…"), others.map((each) => option(each.key, fullName(each), each.key === against)));
}

function refusalPart({ refusal, reasons, offer }, wanted) {
  const words = offer && [
    offer.vary.length > 0 && `with ${offer.vary.join(" and ")} varied`,
    offer.common && "on the tasks that they share unchanged",
  ].filter(Boolean).join(", ");
  return [
    h("h2", refusal),
    reasons.map((reason) => h("p.finding.error", reason)),
    offer && h("p", h("a", { href: link({ ...wanted, vary: offer.vary.join(), common: +offer.common }) }, `Compare them ${words}`)),
  ];
}

function comparisonView(wanted) {
  const current = loader();
  let runs, run, baseline, answer;

  async function read(latest) {
    const pair = [wanted.against, wanted.run].map((key) => findRun(latest, key));
    const options = [wanted.common ? "common" : "all", ...(wanted.vary?.split(",") ?? [])];
    answer = await current(pair.map((each) => each.version).join(), "comparison", wanted.against, wanted.run, ...options);
    [runs, [baseline, run]] = [latest, pair];
  }

  function render() {
    const named = (letter, each) => h("p", `${letter}: `, runLink(each), h("span.quiet", ` ${each.id}`));
    const body = !answer
      ? quiet("This file holds comparisons of its newest runs only.")
      : answer.blocks?.map((block) => BLOCKS[block.kind](block)) ?? refusalPart(answer, wanted);
    const element = h(".comparison", h("h1", "Comparison"), named("A, the baseline", baseline), named("B", run),
      h(".controls", baselineChoice(runs, run)), body);
    return { title: "Comparison", crumbs: runCrumbs(run), element };
  }

  return { read, render };
}
