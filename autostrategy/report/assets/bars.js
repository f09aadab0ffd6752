// Peak memory and traffic, with one bar for all ranks that have equal figures.

const AXES = {
  mp: "tensor parallel",
  pp: "between stages",
  dp: "between replicas",
  shard: "within a sharding group",
  replica: "between sharding groups",
  world: "among all ranks",
};
const axisColour = (axis) => (axis in AXES ? axis : "world");

function groupName({ rank, pp, replicas }) {
  if (replicas.length * stageSize === 1) return `rank ${rank}`;
  if (groups.length === 1) return "every rank";
  const [first, last] = [replicas[0], replicas.at(-1)];
  const dp =
    last - first >= replicas.length
      ? `dp ${first} and ${replicas.length - 1} more`
      : `dp ${first}${last > first ? `–${last}` : ""}`;
  return [...(mesh.pp > 1 ? [`stage ${pp}`] : []), ...(data.pipelines.length > 1 ? [dp] : [])].join(", ");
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
      counted(replicas.length * stageSize, "rank"),
      ...partsOf(stage).map(({ name, amount }) => `${name} ${showBytes(amount)}`),
    ]);
    followers.push(() => bar.classList.toggle("chosen", groups.length > 1 && stage === chosen.stage));
    holder.append(bar);
  }
}

function showAxes(axes) {
  const row = (tag, ...values) => element("tr", {}, ...values.map((value) => element(tag, {}, value)));
  const rows = axes.map((axis) => {
    const everyone = sum(groups.map(({ stage, replicas }) => (stage.traffic[axis] ?? 0) * replicas.length * stageSize));
    const name = keyed({ colour: axisColour(axis), name: axis in AXES ? `${axis}: ${AXES[axis]}` : axis });
    return row("td", name, showBytes(chosen.stage.traffic[axis] ?? 0), showBytes(everyone));
  });
  find("#axes").replaceChildren(row("th", "axis", `rank ${chosen.rank}`, "all ranks"), ...rows);
}

function startBars() {
  drawBars(find("#peaks .bars"), (stage) => memoryParts(stage, stage.peak_bytes - stateBytes(stage)), overflows);
  find("#peaks .legend").append(...memoryParts(chosen.stage, 0).map(keyed));
  const axes = [...new Set(groups.flatMap(({ stage }) => Object.keys(stage.traffic)))].sort();
  if (!axes.length) return find("#traffic").append(element("p", { className: "quiet" }, "Nothing is sent."));
  drawBars(find("#traffic .bars"), ({ traffic }) =>
    axes.map((axis) => ({ colour: axisColour(axis), name: axis, amount: traffic[axis] ?? 0 })),
  );
  followers.push(() => showAxes(axes));
}
