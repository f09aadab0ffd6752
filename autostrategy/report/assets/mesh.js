// The ranks: a block for each replica, with a row for each stage and a column for each part of a split tensor.

const MOST_CELLS = 2048; // of a larger world, only the replicas around the chosen rank are drawn
const COLOURINGS = {
  "peak memory": { field: "peak_bytes", show: showBytes },
  traffic: { field: "sent_bytes", show: showBytes },
  bubble: { field: "bubble", show: showShare },
};
const HOST_COLOURS = ["forward", "weight", "backward", "transfer", "update", "mp", "dp"];
const cells = new Map();

function drawMesh() {
  const shown = Math.max(1, Math.floor(MOST_CELLS / replicaSize));
  const first = chosen.dp - (chosen.dp % shown);
  const replicas = range(Math.min(shown, mesh.dp - first), first);
  const isNumbered = worldSize <= 128;
  const [width, height] = isNumbered ? [44, mesh.pp > 4 ? 20 : 30] : worldSize > 512 ? [10, 9] : [14, 14];
  const cell = (rank) => {
    const made = element(
      "button",
      { className: "cell", value: rank, tabIndex: -1, ariaLabel: `rank ${rank}` },
      isNumbered ? rank : "",
    );
    cells.set(rank, made);
    return made;
  };
  const block = (dp) => {
    const grid = element("div", { className: "cells", style: { gridTemplateColumns: `repeat(${stageSize}, auto)` } });
    grid.append(...range(replicaSize, dp * replicaSize).map(cell));
    return element("div", { className: "replica" }, element("p", {}, `dp ${dp}`), grid);
  };
  cells.clear();
  const holder = find("#replicas");
  holder.classList.toggle("dense", replicaSize === 1);
  holder.classList.toggle("narrow", replicaSize > 1 && width * stageSize < 40);
  holder.style.setProperty("--width", `${width}px`);
  holder.style.setProperty("--height", `${height}px`);
  holder.replaceChildren(...replicas.map(block));
  const about = [
    replicaSize > 1 ? `Blocks are replicas (dp), rows are stages (pp), columns are parts (${stageAxes.join(", ")}).` : "",
    replicas.length < mesh.dp ? `Showing dp ${first} to ${replicas.at(-1)}; type a rank to see others.` : "",
    worldSize > 1 ? "Click a rank." : "",
  ];
  find("#mesh-about").textContent = about.join(" ");
  colourMesh();
}

function colourMesh() {
  const colouring = COLOURINGS[find("#colouring").value];
  const amounts = colouring ? groups.map(({ stage }) => stage[colouring.field]) : [];
  const [low, high] = [Math.min(...amounts), Math.max(...amounts)];
  const floor = Math.min(low, 0.75 * high); // a slight difference must look slight
  for (const [rank, cell] of cells) {
    const { stage, host } = locate(rank);
    const depth = colouring && high ? (stage[colouring.field] - floor) / (high - floor) : 0;
    cell.classList.toggle("deep", !colouring || depth > 0.55);
    cell.style.background = colouring
      ? `color-mix(in srgb, var(--high) ${Math.round(100 * depth)}%, var(--low))`
      : `var(--${HOST_COLOURS[host % HOST_COLOURS.length]})`;
  }
  const legend = [];
  if (!colouring)
    legend.push([`${counted(hostCount, "host")} of ${counted(cluster.devices, "device")}; the colours repeat`]);
  else if (high > low) legend.push([colouring.show(floor), element("i", { className: "ramp" }), colouring.show(high)]);
  else if (worldSize > 1) legend.push([`${colouring.show(high)} on every rank`]);
  if (hostCount > 1) legend.push([element("i", { className: "swatch neighbour" }), "on the chosen rank's host"]);
  find("#mesh-legend").replaceChildren(...legend.map((parts) => element("span", {}, ...parts)));
}

function markMesh() {
  if (!cells.has(chosen.rank)) drawMesh();
  for (const [rank, cell] of cells) {
    cell.classList.toggle("chosen", rank === chosen.rank);
    cell.classList.toggle("neighbour", hostCount > 1 && locate(rank).host === chosen.host);
  }
}

function startMesh() {
  const [holder, select] = [find("#replicas"), find("#colouring")];
  select.append(...[...Object.keys(COLOURINGS), ...(hostCount > 1 ? ["host"] : [])].map((name) => new Option(name)));
  select.parentElement.hidden = worldSize === 1;
  select.onchange = colourMesh;
  holder.onclick = ({ target }) => target.matches(".cell") && choose(Number(target.value));
  explain(holder, ({ target }) => {
    if (!target.matches(".cell")) return null;
    const at = locate(Number(target.value));
    const figures = Object.entries(COLOURINGS).map(([name, { field, show }]) => `${name} ${show(at.stage[field])}`);
    return [`Rank ${at.rank}`, showPlace(at), ...figures];
  });
  followers.push(markMesh);
}
