// The ranks: a block for each replica, with a row for each stage and a column for each part of a split tensor.

const MOST_CELLS = 2048; // of a larger world, only the replicas around the chosen rank are drawn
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
    const names = [`dp ${dp}`, ...(expertGroup > 1 ? [`ep ${dp % expertGroup}`] : [])];
    const label = (name) => element("span", {}, name);
    grid.append(...range(replicaSize, dp * replicaSize).map(cell));
    return element("div", { className: "replica" }, element("p", {}, ...names.map(label)), grid);
  };
  cells.clear();
  const holder = find("#replicas");
  holder.classList.toggle("dense", replicaSize === 1 && !(isNumbered && expertGroup > 1));
  holder.classList.toggle("narrow", replicaSize > 1 && width * stageSize < 40);
  holder.style.setProperty("--width", `${width}px`);
  holder.style.setProperty("--height", `${height}px`);
  holder.replaceChildren(...replicas.map(block));
  const columns = stageAxes.filter((axis) => mesh[axis] > 1).join(" × ");
  const layout = ["Blocks are replicas (dp)", ...(mesh.pp > 1 ? ["rows are stages (pp)"] : [])];
  if (columns) layout.push(`columns count along ${columns}`);
  const about = [
    replicaSize > 1 ? `${layout.join(", ")}.` : "",
    expertGroup > 1 ? `Each group of ${expertGroup} neighbouring replicas divides the experts (ep).` : "",
    expertGroup > 1 ? "Every expert is taken to get an even share of the tokens." : "",
    replicas.length < mesh.dp ? `Showing dp ${first} to ${replicas.at(-1)}; type a rank to see others.` : "",
    worldSize > 1 ? "Choose a rank." : "",
  ];
  find("#mesh-about").textContent = about.join(" ");
  colourMesh();
}

const shade = (depth) => `color-mix(in srgb, var(--high) ${Math.round(100 * depth)}%, var(--low))`;

// Each function colours the cells, and returns its legend.
function colourByHost() {
  for (const [rank, cell] of cells) {
    cell.classList.add("deep");
    cell.style.background = `var(--${HOST_COLOURS[locate(rank).host % HOST_COLOURS.length]})`;
  }
  const remark = hostCount > HOST_COLOURS.length ? "; the colours repeat" : "";
  return [`${counted(hostCount, "host")} of ${counted(cluster.devices, "device")}${remark}`];
}

function colourBy({ field, show }) {
  const amounts = groups.map(({ stage }) => stage[field]).sort((a, b) => a - b);
  const tiedAt = new Map(amounts.map((amount) => [show(amount), amount]));
  const [low, high] = [amounts[0], amounts.at(-1)];
  const floor = Math.min(low, 0.75 * high); // a slight difference must look slight
  const depthOf = (amount) => (high ? (tiedAt.get(show(amount)) - floor) / (high - floor) : 0);
  for (const [rank, cell] of cells) {
    const depth = depthOf(locate(rank).stage[field]);
    cell.classList.toggle("deep", depth > 0.55);
    cell.style.background = shade(depth);
  }
  if (tiedAt.size === 1) return worldSize > 1 ? [`${show(high)} on every rank`] : [];
  const background = `linear-gradient(90deg, ${shade(depthOf(low))}, ${shade(1)})`;
  return [show(low), element("i", { className: "ramp", style: { background } }), show(high)];
}

function colourMesh() {
  const measure = MEASURES[find("#colouring").value];
  const legend = [measure ? colourBy(measure) : colourByHost()];
  if (hostCount > 1) legend.push([element("i", { className: "swatch neighbour" }), "on the chosen rank's host"]);
  find("#mesh-legend").replaceChildren(...legend.map((parts) => element("span", {}, ...parts)));
}

function markMesh() {
  if (!cells.has(chosen.rank)) drawMesh();
  for (const [rank, cell] of cells) {
    cell.classList.toggle("chosen", rank === chosen.rank);
    cell.classList.toggle("neighbour", hostCount > 1 && locate(rank).host === chosen.host);
    cell.tabIndex = rank === chosen.rank ? 0 : -1; // the whole mesh is one stop of the Tab key
  }
}

// Left and right run along a row, through all the blocks.
function moveInMesh([across, down]) {
  const place = clamp(chosen.dp * stageSize + chosen.column + across, 0, mesh.dp * stageSize - 1);
  const pp = clamp(chosen.pp + down, 0, mesh.pp - 1);
  choose(rankAt({ dp: Math.floor(place / stageSize), pp, column: place % stageSize }));
  cells.get(chosen.rank).focus({ focusVisible: true });
}

function startMesh() {
  const [holder, select] = [find("#replicas"), find("#colouring")];
  select.append(...[...Object.keys(MEASURES), ...(hostCount > 1 ? ["host"] : [])].map((name) => new Option(name)));
  select.parentElement.hidden = worldSize === 1;
  select.onchange = colourMesh;
  holder.onclick = ({ target }) => target.matches(".cell") && choose(Number(target.value));
  onArrows(holder, moveInMesh);
  explain(holder, ({ target }) => {
    if (!target.matches(".cell")) return null;
    const at = locate(Number(target.value));
    const figures = Object.entries(MEASURES).map(([name, { field, show }]) => `${name} ${show(at.stage[field])}`);
    return [`Rank ${at.rank}`, showPlace(at), ...figures];
  });
  followers.push(markMesh);
}
