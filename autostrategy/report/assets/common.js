// The data, the chosen rank, and what all parts of the page use. The scripts are joined into one module.

async function unpack(text) {
  const packed = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const find = (selector) => document.querySelector(selector);
const data = await unpack(find("#data").textContent);
const { mesh, cluster } = data;
const sizeOf = (axes) => axes.reduce((size, axis) => size * mesh[axis], 1);
// The axes come outermost first: the replicas', the stages', and then those that divide a stage into columns.
const stageAxes = data.axes.slice(2);
const stageSize = sizeOf(stageAxes);
const replicaSize = mesh.pp * stageSize;
const worldSize = mesh.dp * replicaSize;
const hostCount = cluster ? Math.ceil(worldSize / cluster.devices) : 1;

const range = (length, first = 0) => Array.from({ length }, (_, index) => first + index);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const most = (numbers) => numbers.reduce((largest, number) => Math.max(largest, number), 0);
const clamp = (number, low, high) => Math.max(low, Math.min(high, number));

const rankAt = ({ dp, pp, column }) => dp * replicaSize + pp * stageSize + column;
// ep adds no ranks: it counts within each group of neighbouring replicas.
const expertGroup = mesh.ep ?? 1;
const namedAxes = expertGroup > 1 ? ["dp", "ep", ...data.axes.slice(1)] : data.axes;

function indexAlong(rank, axis) {
  if (axis === "ep") return indexAlong(rank, "dp") % expertGroup;
  return Math.floor(rank / sizeOf(data.axes.slice(data.axes.indexOf(axis) + 1))) % mesh[axis];
}

function locate(rank) {
  const [dp, pp] = [indexAlong(rank, "dp"), indexAlong(rank, "pp")];
  const pipeline = data.pipelines[data.replicas[dp].pipeline];
  const host = cluster ? Math.floor(rank / cluster.devices) : 0;
  return { rank, dp, pp, column: rank % stageSize, host, pipeline, stage: pipeline.stages[pp] };
}

// The ranks that have equal figures, each group given by its first.
const groups = data.pipelines.flatMap((_, index) => {
  const replicas = range(mesh.dp).filter((dp) => data.replicas[dp].pipeline === index);
  return range(mesh.pp).map((pp) => ({ ...locate(rankAt({ dp: replicas[0], pp, column: 0 })), replicas }));
});

const ranksIn = (some) => sum(some.map(({ replicas }) => replicas.length * stageSize));

let chosen = locate(data.rank);
const followers = [];

function choose(rank) {
  chosen = locate(rank);
  followers.forEach((follow) => follow());
}

const showCount = (number) => number.toLocaleString("en-US");
const counted = (number, one, many = `${one}s`) => `${showCount(number)} ${number === 1 ? one : many}`;
const capitalized = (words) => words[0].toUpperCase() + words.slice(1);
const showShare = (share) => `${(100 * share).toFixed(1)}%`;
const showPlace = ({ rank, host }) =>
  [...namedAxes.map((axis) => `${axis} ${indexAlong(rank, axis)}`), ...(hostCount > 1 ? [`host ${host}`] : [])].join(" · ");

// Ascending numbers, with neighbours joined: "0–2, 5".
function showRuns(numbers) {
  const runs = [];
  for (const number of numbers) {
    if (runs.at(-1)?.[1] === number - 1) runs.at(-1)[1] = number;
    else runs.push([number, number]);
  }
  return runs.map(([first, last]) => (last > first ? `${first}–${last}` : first)).join(", ");
}

function byteUnit(bytes) {
  const power = clamp(Math.floor(Math.log2(bytes) / 10), 0, 4);
  return [1024 ** power, ["B", "KiB", "MiB", "GiB", "TiB"][power]];
}

function showBytes(bytes) {
  const [size, unit] = byteUnit(bytes);
  return `${(bytes / size).toFixed(size > 1 ? 1 : 0)} ${unit}`;
}

function showSeconds(seconds) {
  const milliseconds = Math.round(1e9 * seconds) / 1e6; // less than a nanosecond is an error of rounding
  return seconds >= 1 ? `${seconds.toFixed(2)} s` : `${Number(milliseconds.toPrecision(3))} ms`;
}

// Strings become text nodes, never markup.
function element(tag, properties = {}, ...children) {
  const { style, ...rest } = properties;
  const made = Object.assign(document.createElement(tag), rest);
  Object.assign(made.style, style);
  made.append(...children);
  return made;
}

// A transfer is drawn as a line through the bubble, and so is its key.
const TRANSFER_KEY = "linear-gradient(var(--idle) 40%, var(--transfer) 40% 60%, var(--idle) 60%)";
const swatch = (colour) =>
  element("i", { className: "swatch", style: { background: colour === "transfer" ? TRANSFER_KEY : `var(--${colour})` } });
const keyed = ({ colour, name }) => element("span", {}, swatch(colour), name);

// What ranks are compared by. Two that show the same figure are tied, whatever digits lie beyond it.
const MEASURES = {
  "peak memory": { field: "peak_bytes", show: showBytes },
  traffic: { field: "sent_bytes", show: showBytes },
  bubble: { field: "bubble", show: showShare },
};

const stateBytes = (stage) => stage.param_bytes + stage.grad_bytes + stage.optimizer_bytes;
const overflows = (stage) => Boolean(cluster) && stage.peak_bytes > cluster.memory;

const MEMORY_KINDS = [
  { colour: "params", name: "parameters" },
  { colour: "grads", name: "gradients" },
  { colour: "optimizer", name: "optimizer state" },
  { colour: "activations", name: "activations" },
  { colour: "unsharded", name: "unsharded copies" },
  { colour: "temporaries", name: "temporaries" },
];
const hasUnsharded = groups.some(({ stage }) => stage.memory.some(([, , unsharded]) => unsharded > 0));

// All that a rank holds at one moment, from the bottom up. `transient` has the bytes of the last three kinds.
function memoryParts(stage, transient = stage.at_peak) {
  const amounts = [stage.param_bytes, stage.grad_bytes, stage.optimizer_bytes, ...transient];
  return MEMORY_KINDS.map((kind, index) => ({ ...kind, amount: amounts[index] })).filter(
    ({ colour }) => hasUnsharded || colour !== "unsharded",
  );
}
