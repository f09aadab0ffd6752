// The header, and the chosen rank's figures.

function showSizes(sizes) {
  const distinct = [...new Set(sizes)].sort((a, b) => b - a);
  return distinct.map(showCount).join(" or ");
}

function facts() {
  const { mode, virtual } = data.schedule;
  const microBatches = counted(data.pipelines[0].sizes.length, "micro-batch", "micro-batches");
  return [
    `${counted(worldSize, "rank")} on ${data.device}${hostCount > 1 ? `, ${counted(hostCount, "host")}` : ""}`,
    data.axes.map((axis) => `${axis} ${mesh[axis]}`).join(" × ") + (mesh.sp ? " with sp" : ""),
    `batch of ${showCount(data.samples)}`,
    `${microBatches} of ${showSizes(data.pipelines.flatMap((pipeline) => pipeline.sizes))}`,
    ...(mesh.pp > 1 ? [virtual > 1 ? `${mode}, ${virtual} chunks a stage` : mode] : []),
  ];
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
  const worst = (field) => groups.reduce((found, group) => (group.stage[field] > found.stage[field] ? group : found));
  const where = (field) => {
    if (new Set(groups.map(({ stage }) => stage[field])).size > 1) return `most on rank ${worst(field).rank}`;
    return worldSize > 1 ? "on every rank" : "on the one rank";
  };
  const [fullest, idlest, loudest] = ["peak_bytes", "bubble", "sent_bytes"].map(worst);
  const isOver = overflows(fullest.stage);
  const room = cluster ? `; ${isOver ? "does not fit" : "fits"} in ${showBytes(cluster.memory)}` : "";
  return [
    cluster
      ? tile("Time of an update", showSeconds(data.seconds), cluster.label)
      : tile("Time of an update", "unknown", "give --cluster or --device gpu", "quiet"),
    tile("Peak memory", showBytes(fullest.stage.peak_bytes), where("peak_bytes") + room, isOver ? "bad" : ""),
    tile("Pipeline bubble", showShare(idlest.stage.bubble), mesh.pp > 1 ? where("bubble") : "there is one stage"),
    tile("Sent by a rank", showBytes(loudest.stage.sent_bytes), where("sent_bytes")),
  ];
}

function showFigures() {
  const { stage, dp } = chosen;
  const rows = [
    [`Rank ${chosen.rank} takes`, counted(data.replicas[dp].samples, "sample")],
    ["Peak memory", showBytes(stage.peak_bytes), overflows(stage) ? "bad" : ""],
    ["Parameters", showBytes(stage.param_bytes)],
    ["Gradients", showBytes(stage.grad_bytes)],
    ["Optimizer state", showBytes(stage.optimizer_bytes)],
    ["Kept activations", showBytes(stage.activation_bytes)],
    ...(stage.offloaded_bytes ? [["Offloaded", showBytes(stage.offloaded_bytes)]] : []),
    ["Sent", showBytes(stage.sent_bytes)],
    ["Bubble", showShare(stage.bubble)],
  ];
  const names = { compute: "Computing", communication: "Communicating", optimizer: "Updating", idle: "Waiting" };
  for (const [part, seconds] of Object.entries(stage.times ?? {}))
    rows.push([names[part] ?? part, showSeconds(seconds)]);
  const entry = ([name, value, className = ""]) =>
    element("div", {}, element("dt", {}, name), element("dd", { className }, value));
  find("#figures").replaceChildren(...rows.map(entry));
}

function startSummary() {
  document.title = find("#title").textContent = data.title;
  find("#facts").append(...facts().map((fact) => element("li", {}, fact)));
  find("#tiles").append(...tiles());
  find("#notes").append(...data.notes.map((note) => element("li", {}, note)));
  const input = find("#rank");
  input.max = worldSize - 1;
  input.oninput = () => input.value !== "" && input.validity.valid && choose(input.valueAsNumber);
  input.onblur = () => (input.value = chosen.rank);
  followers.push(showFigures, () => {
    if (input.valueAsNumber !== chosen.rank) input.value = chosen.rank;
    find("#place").textContent = showPlace(chosen);
  });
}
