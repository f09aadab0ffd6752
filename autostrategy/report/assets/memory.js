// The chosen rank's memory over time: the persistent state by kind, and on top of it what comes and goes.

const MEMORY_HEIGHT = 200;
const HEADROOM = 22; // pixels above the highest level, for its label

const MEMORY_STEPS = 50; // of an arrow key, across the chart

// Each time at which the bytes beyond the state change, with their parts. The optimizer follows the schedule.
function course({ stage }) {
  const points = stage.memory.map(([time, ...parts]) => ({ time, parts }));
  return [...points, { time: scheduleEnd, parts: stage.in_update, isInUpdate: true }];
}

const peaksOf = (rank) => course(rank).filter(({ parts }) => sum(parts) >= sum(rank.stage.at_peak));

function paintCourse(chart, y) {
  // A column of pixels shows the most that is held in it, so that a short peak stays in sight.
  const [points, step] = [course(chosen), 1 / chart.density];
  const changes = [];
  let [next, held] = [0, [0, 0, 0]];
  for (; next < points.length && points[next].time < stretch.start; next++) held = points[next].parts;
  for (let x = LEFT; x < chart.right; x += step) {
    const end = chart.time(x + step) * (1 + 1e-9);
    let fullest = held;
    for (; next < points.length && points[next].time <= end; next++) {
      held = points[next].parts;
      if (sum(held) > sum(fullest)) fullest = held;
    }
    if (fullest !== changes.at(-1)?.parts) changes.push({ x, parts: fullest });
  }
  // Each kind is one shape that reaches down to zero, and the kinds below it are painted over it.
  const stacks = changes.map(({ parts }) => memoryParts(chosen.stage, parts).map(({ amount }) => amount));
  for (const [index, { colour }] of [...memoryParts(chosen.stage).entries()].reverse()) {
    const shape = new Path2D(`M${LEFT} ${y(0)}`);
    changes.forEach(({ x }, at) => {
      const level = y(sum(stacks[at].slice(0, index + 1)));
      shape.lineTo(x, level);
      shape.lineTo(changes[at + 1]?.x ?? chart.right, level);
    });
    shape.lineTo(chart.right, y(0));
    chart.pen.fillStyle = chart.colour(colour);
    chart.pen.fill(shape);
  }
}

// Every moment that reaches the peak gets a dot, and the first in sight the label.
function paintPeaks(chart, level) {
  const peaks = peaksOf(chosen).filter(({ time }) => stretch.start <= time && time <= stretch.end);
  if (!peaks.length) return;
  const label = `peak ${showBytes(chosen.stage.peak_bytes)}${peaks[0].isInUpdate ? ", in the optimizer" : ""}`;
  const x = chart.x(peaks[0].time);
  const isLeft = x < (LEFT + chart.right) / 2;
  chart.text("ink", label, x + (isLeft ? -3 : 3), level - 12, isLeft ? "left" : "right", 700);
  for (const { time } of peaks) {
    chart.pen.beginPath();
    chart.pen.arc(chart.x(time), level, 2.5, 0, 2 * Math.PI);
    chart.pen.fill();
  }
}

function paintMemory(chart) {
  // One scale for all ranks, so that they can be compared.
  const fullest = most(groups.map((group) => group.stage.peak_bytes)) || 1;
  const showsLimit = cluster && cluster.memory < 1.5 * fullest;
  const top = Math.max(fullest, showsLimit ? cluster.memory : 0);
  const y = (bytes) => MEMORY_HEIGHT - (bytes / top) * (MEMORY_HEIGHT - HEADROOM);
  const [size, unit] = byteUnit(top);
  for (const tick of ticks(0, top / size, 5)) {
    chart.box("line", LEFT, Math.round(y(tick * size)), chart.right - LEFT, 1);
    chart.text("muted", `${tick} ${unit}`, LEFT - 8, y(tick * size), "right");
  }
  paintCourse(chart, y);
  if (showsLimit) {
    for (let x = LEFT; x < chart.right - 5; x += 9) chart.box("bad", x, y(cluster.memory) - 0.75, 5, 1.5);
    chart.text("bad", "device", chart.right + 6, y(cluster.memory), "left");
  }
  paintPeaks(chart, y(chosen.stage.peak_bytes));
}

function describeMemory(time) {
  if (time === null) return null;
  const { parts = [0, 0, 0] } =
    peaksOf(chosen).find((point) => point.time === time) ?? course(chosen).findLast((point) => point.time <= time) ?? {};
  const lines = memoryParts(chosen.stage, parts).map(({ name, amount }) => `${name} ${showBytes(amount)}`);
  return [`${showBytes(stateBytes(chosen.stage) + sum(parts))} at ${showTime(time)}`, ...lines.reverse()];
}

// Left and right take even steps, and up leads to the peak.
function stepInMemory(time, [across, down]) {
  const moved = clamp(time + (across * (stretch.end - stretch.start)) / MEMORY_STEPS, 0, duration);
  return [down < 0 ? (peaksOf(chosen)[0]?.time ?? time) : moved, HEADROOM];
}

function startMemory() {
  new Chart(find("#memory canvas"), {
    height: MEMORY_HEIGHT,
    paint: paintMemory,
    describe: describeMemory,
    step: stepInMemory,
  });
  find("#memory .legend").append(...memoryParts(chosen.stage).map(keyed));
  followers.push(() => {
    const { rank, stage } = chosen;
    const room = cluster ? ` of ${showBytes(cluster.memory)}` : "";
    const away = stage.offloaded_bytes ? `; ${showBytes(stage.offloaded_bytes)} more is offloaded` : "";
    find("#memory-about").textContent = `Rank ${rank} holds at most ${showBytes(stage.peak_bytes)}${room}${away}.`;
  });
}
