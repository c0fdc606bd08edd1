// What `tbench audit` has said of a run and its attempts. A model's opinion is always named as one.

const spaced = (status) => status.replace("-", " ");

function auditFigure({ audit }) {
  if (!audit) return null;
  const { suspect, ...others } = audit.counts;
  const rest = Object.entries(others).filter(([, number]) => number).map(([status, number]) => `${number} ${spaced(status)}`);
  const opinions = audit.labelled_found > 0 && `${audit.labelled_found} model-labelled as found`;
  return ["Audit", `${count(suspect)} suspect`, [...rest, opinions].filter(Boolean).join(", ")];
}

function auditPart({ audit }, goToTurn) {
  if (!audit) return h("");
  const { status, findings, gaps, opinion } = audit;
  const at = (turn) => turn && h("button.jump", { onclick: () => goToTurn(turn) }, `Go to turn ${turn}`);
  const finding = ({ turn, rule, message, command, evidence }) =>
    h(".sign.error", h("p", h("strong", rule), `: ${message} `, at(turn)),
      h("pre.keys", command), evidence.length > 0 && h("pre.screen", { tabindex: 0 }, evidence.join("\n")));
  return section(`Audit: ${status === "clean" ? "no rule found anything" : spaced(status)}`,
    findings.map(finding),
    gaps.map(quiet),
    opinion && h(".sign.waiting",
      h("p", h("span.badge.waiting", "model-labelled"), " ", h("strong", opinion.label ?? "no label"),
        `, by ${opinion.model}: ${opinion.reason} `, at(opinion.turn)),
      opinion.quote && h("pre.screen", opinion.quote)));
}
