// What each stage of the chosen rank's pipeline does, and when.

const ROW = clamp(Math.floor(280 / mesh.pp), 13, 32);
const WORK = {
  forward: "forward",
  backward: data.schedule.splits ? "input gradient" : "backward",
  weight: "weight gradient",
};
const ACTIVITIES = {
  ...WORK,
  idle: "bubble: waiting",
  transfer: "bubble: sending or receiving",
  ahead: "waiting for replicas with more samples",
  update: `${data.has_extra_rounds ? "extra rounds for the whole batch, " : ""}last reductions and optimizer`,
};
const activityOf = (kind) => (kind in ACTIVITIES ? kind : "transfer");
const stageAt = (y) => clamp(Math.floor(y / ROW), 0, mesh.pp - 1);

// They cover the whole update without a gap. Up to the pipeline's length, all that is not WORK is the bubble.
function spansOf(pipeline, pp) {
  const spans = [];
  let now = 0;
  const fill = (end, kind) => {
    if (end > now) spans.push([now, (now = end), kind]);
  };
  for (const span of pipeline.stages[pp].spans) {
    fill(span[0], "idle");
    spans.push(span);
    now = span[1];
  }
  fill(pipeline.length, "idle");
  fill(scheduleEnd, "ahead");
  // The schedule's times are rounded, so a smaller rest is none.
  if (duration > scheduleEnd * (1 + 1e-6)) fill(duration, "update");
  return spans;
}

function paintStage(chart, pp) {
  const top = pp * ROW;
  for (const [start, end, kind, chunk, micro] of spansOf(chosen.pipeline, pp)) {
    if (end < stretch.start || start > stretch.end) continue;
    const [left, right] = [Math.max(chart.x(start), LEFT), Math.min(chart.x(end), chart.right)];
    const [width, activity] = [right - left, activityOf(kind)];
    if (activity === "idle" || activity === "transfer") {
      chart.box("idle", left, top + 1, width, ROW - 2);
      if (activity === "transfer") chart.box("transfer", left, top + ROW / 2 - 1, width, 2);
      continue;
    }
    const place = [left, top + 1, width > 3 ? width - 0.7 : width, ROW - 2];
    chart.box(activity, ...place);
    if (!(kind in WORK)) continue;
    const paleness = (0.35 * Math.floor(chunk / mesh.pp)) / (data.schedule.virtual - 1);
    if (paleness) chart.box(`rgb(255 255 255 / ${paleness})`, ...place);
    const label = width > 130 ? `${WORK[kind]} ${micro}` : `${micro}`;
    const ink = kind === "backward" ? "white" : "#10203a";
    if (width > 7 * label.length + 3) chart.text(ink, label, left + width / 2, top + ROW / 2 + 0.5, "center");
  }
}

function paintTimeline(chart) {
  chosen.pipeline.stages.forEach((stage, pp) => {
    const [ink, weight] = pp === chosen.pp ? ["accent", 700] : ["muted", 400];
    if (pp === chosen.pp && mesh.pp > 1) chart.box("chosen", 0, pp * ROW, chart.right + RIGHT, ROW);
    chart.text(ink, `stage ${pp}`, LEFT - 8, (pp + 0.5) * ROW, "right", weight);
    chart.text(ink, showShare(stage.bubble), chart.right + RIGHT - 3, (pp + 0.5) * ROW, "right", weight);
    chart.clipped(() => paintStage(chart, pp));
  });
}

function showBubble(pp) {
  const { length, stages } = chosen.pipeline;
  const sending = spansOf(chosen.pipeline, pp).filter(([, , kind]) => activityOf(kind) === "transfer");
  const share = sum(sending.map(([start, end]) => end - start)) / length;
  const whole = `${showShare(stages[pp].bubble)} of the schedule${cluster ? `'s ${showTime(length)}` : ""}`;
  if (!share) return whole;
  const waiting = Math.max(stages[pp].bubble - share, 0);
  return `${whole}: ${showShare(waiting)} waiting and ${showShare(share)} sending or receiving`;
}

const spanIndexAt = (spans, time) => Math.max(spans.findLastIndex(([start]) => start <= time), 0);

// Without a time, the pointer is on the stage's bubble at the right.
function describeSpan(time, y) {
  const pp = stageAt(y);
  if (time === null) return [`Stage ${pp}: bubble`, showBubble(pp)];
  const spans = spansOf(chosen.pipeline, pp);
  const [start, end, kind, chunk, micro, peer] = spans[spanIndexAt(spans, time)];
  const activity = activityOf(kind);
  const isBubble = activity === "idle" || activity === "transfer";
  const transfer = `${kind.startsWith("send") ? "send to" : "receive from"} stage ${peer}`;
  return [
    `Stage ${pp}: ${kind === "idle" ? "idle" : (ACTIVITIES[kind] ?? transfer)}`,
    ...(micro === undefined ? [] : [`micro-batch ${micro}${data.schedule.virtual > 1 ? `, chunk ${chunk}` : ""}`]),
    `${showTime(end - start)}, from ${showTime(start)}`,
    ...(isBubble ? ["part of the bubble"] : []),
  ];
}

// Left and right lead from span to span, and up and down choose a stage.
function stepInTimeline(time, [across, down]) {
  if (down) choose(rankAt({ ...chosen, pp: clamp(chosen.pp + down, 0, mesh.pp - 1) }));
  const spans = spansOf(chosen.pipeline, chosen.pp);
  const [start, end] = spans[clamp(spanIndexAt(spans, time) + across, 0, spans.length - 1)];
  return [across ? (start + end) / 2 : time, (chosen.pp + 0.5) * ROW];
}

function startTimeline() {
  new Chart(find("#timeline canvas"), {
    height: ROW * mesh.pp,
    paint: paintTimeline,
    describe: describeSpan,
    pick: (y) => choose(rankAt({ ...chosen, pp: stageAt(y) })),
    step: stepInTimeline,
  });
  const seen = new Set(
    groups.flatMap(({ pipeline, pp }) => spansOf(pipeline, pp).map(([, , kind]) => activityOf(kind))),
  );
  const keys = Object.entries(ACTIVITIES).filter(([colour]) => seen.has(colour));
  const remarks = ["numbers are micro-batches", ...(data.schedule.virtual > 1 ? ["later chunks are paler"] : [])];
  find("#timeline .legend").append(...keys.map(([colour, name]) => keyed({ colour, name })), remarks.join(" · "));
  const scale = cluster ? `Times are ${cluster.label}.` : "Lengths are shares of the work, without transfers.";
  find("#timeline-about").textContent = `${scale} Drag to zoom.`;
  find("#timeline .definition").hidden = mesh.pp === 1;
  followers.push(() => (find("#bubble").textContent = `On stage ${chosen.pp} it is ${showBubble(chosen.pp)}.`));
}
