// The header, and the chosen rank's figures.

function showSizes(sizes) {
  const distinct = [...new Set(sizes)].sort((a, b) => b - a);
  return distinct.map(showCount).join(" or ");
}

function facts() {
  const { mode, virtual } = data.schedule;
  const microBatches = counted(data.pipelines[0].sizes.length, "micro-batch", "micro-batches");
  const within = [...(expertGroup > 1 ? [`ep ${expertGroup}`] : []), ...(mesh.sp ? ["sp"] : [])];
  return [
    `${counted(worldSize, "rank")} on ${data.device}${hostCount > 1 ? `, ${counted(hostCount, "host")}` : ""}`,
    data.axes.map((axis) => `${axis} ${mesh[axis]}`).join(" × ") + (within.length ? ` with ${within.join(" and ")}` : ""),
    `batch of ${showCount(data.samples)}`,
    `${microBatches} of ${showSizes(data.pipelines.flatMap((pipeline) => pipeline.sizes))}`,
    ...(mesh.pp > 1 ? [virtual > 1 ? `${mode}, ${virtual} chunks a stage` : mode] : []),
  ];
}

// The highest figure of any rank, and words for all the ranks that have it.
function highest({ field, show }) {
  const value = show(most(groups.map(({ stage }) => stage[field])));
  const tied = groups.filter(({ stage }) => show(stage[field]) === value);
  const count = ranksIn(tied);
  if (count === worldSize) return [value, count > 1 ? "on every rank" : "on the one rank"];
  if (count === 1) return [value, `most on rank ${tied[0].rank}`];
  const distinct = (numbers) => [...new Set(numbers)].sort((a, b) => a - b);
  const [stages, replicas] = [distinct(tied.map(({ pp }) => pp)), distinct(tied.flatMap((group) => group.replicas))];
  const places = [
    ...(stages.length < mesh.pp ? [`${stages.length > 1 ? "stages" : "stage"} ${showRuns(stages)}`] : []),
    ...(replicas.length < mesh.dp ? [`dp ${showRuns(replicas)}`] : []),
  ];
  return [value, `most on ${counted(count, "rank")}${places.length ? ` of ${places.join(", ")}` : ""}`];
}

function tiles() {
  const tile = (name, value, remark, className = "") =>
    element(
      "div",
      { className: "tile" },
      element("p", {}, name),
      element("b", { className }, value),
      element("p", {}, remark),
    );
  const [[peak, fullest], [bubble, idlest]] = [highest(MEASURES["peak memory"]), highest(MEASURES.bubble)];
  const isOver = groups.some(({ stage }) => overflows(stage));
  const room = cluster ? `; ${isOver ? "does not fit" : "fits"} in ${showBytes(cluster.memory)}` : "";
  return [
    cluster
      ? tile("Time of an update", showSeconds(data.seconds), cluster.label)
      : tile("Time of an update", "unknown", "give --cluster or --device gpu", "quiet"),
    tile("Peak memory", peak, fullest + room, isOver ? "bad" : ""),
    tile("Pipeline bubble", bubble, mesh.pp > 1 ? idlest : "there is one stage"),
    tile("Sent by a rank", ...highest(MEASURES.traffic)),
  ];
}

const TIME_PARTS = {
  compute: "Computing",
  communication: "Communicating",
  optimizer: "Updating",
  idle: "Waiting or sending",
};

function showFigures() {
  const { stage, dp } = chosen;
  const entry = ([name, value, className = ""]) =>
    element("div", {}, element("dt", {}, name), element("dd", { className }, value));
  const list = (rows, className = "") => element("dl", { className }, ...rows.map(entry));
  const total = (id, whole, parts) =>
    element("div", { id, className: "total" }, list([whole]), list(parts, "parts"));
  const lists = [
    list([
      [`Rank ${chosen.rank} takes`, counted(data.replicas[dp].samples, "sample")],
      ...(mesh.cp > 1 ? [["Sequences", `1/${mesh.cp} of each`]] : []),
      ...(expertGroup > 1 ? [["Experts", `1/${expertGroup} of all`]] : []),
      ["Sent", showBytes(stage.sent_bytes)],
      ["Bubble", showShare(stage.bubble)],
      ...(stage.offloaded_bytes ? [["Offloaded", showBytes(stage.offloaded_bytes)]] : []),
    ]),
    total(
      "peak-parts",
      ["Peak memory", showBytes(stage.peak_bytes), overflows(stage) ? "bad" : ""],
      memoryParts(stage).map(({ name, amount }) => [capitalized(name), showBytes(amount)]),
    ),
  ];
  if (stage.times) {
    const parts = Object.entries(stage.times).map(([part, seconds]) => [TIME_PARTS[part], showSeconds(seconds)]);
    lists.push(total("time-parts", ["Time", showSeconds(sum(Object.values(stage.times)))], parts));
  }
  find("#figures").replaceChildren(...lists);
}

function startSummary() {
  document.title = find("#title").textContent = data.title;
  find("#facts").append(...facts().map((fact) => element("li", {}, fact)));
  find("#tiles").append(...tiles());
  find("#notes").append(...data.notes.map((note) => element("li", {}, note)));
  followers.push(showFigures);
}
