// Peak memory and traffic, with one bar for all ranks that have equal figures.

const AXES = new Map([
  ["mp", "tensor parallel"],
  ["cp", "between the parts of a sequence"],
  ["ep", "tokens to and from their experts"],
  ["pp", "between stages"],
  ["dp", "between replicas"],
  ["dp_cp", "between copies of a weight, along dp and cp"],
  ["edp", "between copies of an expert"],
  ["shard", "within a sharding group"],
  ["replica", "between sharding groups"],
  ["expert_shard", "within an expert's sharding group"],
  ["expert_replica", "between an expert's sharding groups"],
  ["world", "among all ranks"],
]);
const AXIS_COLOURS = ["mp", "dp", "pp", "weight", "backward", "update", "activations", "high", "bad", "params"];
const usedAxes = [
  ...new Set(groups.flatMap(({ stage }) => Object.keys(stage.traffic).filter((axis) => stage.traffic[axis] > 0))),
].sort();
const axisColour = (axis) => AXIS_COLOURS[usedAxes.indexOf(axis) % AXIS_COLOURS.length];

function groupName({ rank, pp, replicas }) {
  if (replicas.length * stageSize === 1) return `rank ${rank}`;
  if (groups.length === 1) return "every rank";
  return [...(mesh.pp > 1 ? [`stage ${pp}`] : []), ...(data.pipelines.length > 1 ? [`dp ${showRuns(replicas)}`] : [])].join(", ");
}

function drawBars(holder, partsOf, isBad = () => false) {
  const total = (stage) => sum(partsOf(stage).map(({ amount }) => amount));
  const longest = most(groups.map(({ stage }) => total(stage))) || 1;
  for (const group of groups) {
    const { stage, replicas, pp } = group;
    const segment = ({ colour, amount }) =>
      element("i", { style: { background: `var(--${colour})`, width: `${(100 * amount) / longest}%` } });
    const bar = element(
      "button",
      {
        className: "bar",
        onclick: () => choose(rankAt({ ...chosen, dp: replicas.includes(chosen.dp) ? chosen.dp : group.dp, pp })),
      },
      element("span", { className: "quiet" }, groupName(group)),
      element("span", { className: "track" }, ...partsOf(stage).map(segment)),
      element("span", { className: isBad(stage) ? "bad" : "" }, showBytes(total(stage))),
    );
    explain(bar, () => [
      counted(ranksIn([group]), "rank"),
      ...partsOf(stage).map(({ name, amount }) => `${name} ${showBytes(amount)}`),
    ]);
    followers.push(() => bar.classList.toggle("chosen", groups.length > 1 && stage === chosen.stage));
    holder.append(bar);
  }
}

function showAxes() {
  const row = (tag, ...values) => element("tr", {}, ...values.map((value) => element(tag, {}, value)));
  const rows = usedAxes.map((axis) => {
    const everyone = sum(groups.map(({ stage, replicas }) => (stage.traffic[axis] ?? 0) * replicas.length * stageSize));
    const name = keyed({ colour: axisColour(axis), name: AXES.has(axis) ? `${axis}: ${AXES.get(axis)}` : axis });
    return row("td", name, showBytes(chosen.stage.traffic[axis] ?? 0), showBytes(everyone));
  });
  find("#axes").replaceChildren(row("th", "axis", `rank ${chosen.rank}`, "all ranks"), ...rows);
}

function startBars() {
  drawBars(find("#peaks .bars"), memoryParts, overflows);
  find("#peaks .legend").append(...memoryParts(chosen.stage).map(keyed));
  if (!usedAxes.length) return find("#traffic").append(element("p", { className: "quiet" }, "Nothing is sent."));
  drawBars(find("#traffic .bars"), ({ traffic }) =>
    usedAxes.map((axis) => ({ colour: axisColour(axis), name: axis, amount: traffic[axis] ?? 0 })),
  );
  followers.push(showAxes);
}
