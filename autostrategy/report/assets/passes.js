// Each pass's diff. Lines are drawn when they are asked for, some hundreds at a time.

const LINES_AT_ONCE = 500;
const LINE_KINDS = { "+": "added", "-": "removed", "@": "hunk" };

function diffLine(line) {
  const comment = line.indexOf("  # ");
  const parts =
    comment < 0 ? [line] : [line.slice(0, comment), element("span", { className: "quiet" }, line.slice(comment))];
  return element("div", { className: LINE_KINDS[line[0]] ?? "" }, ...parts);
}

function fold(label, rows) {
  const button = element("button", { className: "fold" }, `⋯ ${label}`);
  button.onclick = () => {
    const made = rows();
    button.replaceWith(...made);
    // The keyboard goes on from here, and not from the top of the page.
    if (made[0].tabIndex < 0) made[0].tabIndex = -1;
    made[0].focus({ preventScroll: true });
  };
  return button;
}

// `folds` maps the first line of each folded stretch to its end and its label.
function diffRows(lines, start, end, folds = new Map(), room = LINES_AT_ONCE) {
  const rows = [];
  let next = start;
  while (next < end && rows.length < room) {
    if (folds.has(next)) {
      const [first, [stop, label]] = [next, folds.get(next)];
      rows.push(fold(label, () => diffRows(lines, first, stop)));
      next = stop;
    } else {
      rows.push(diffLine(lines[next++]));
    }
  }
  if (next < end) rows.push(fold(counted(end - next, "more line"), () => diffRows(lines, next, end, folds)));
  return rows;
}

// Each cut of the pipeline is drawn at once, between its two lines, however long the chunks are.
function passRows({ lines, cuts, folds }) {
  const byStart = new Map(folds.map(([start, ...rest]) => [start, rest]));
  const room = Math.ceil(LINES_AT_ONCE / (cuts.length + 1));
  const rows = [];
  let start = 0;
  for (const [index, chunk] of cuts) {
    if (index > start) rows.push(...diffRows(lines, start, index - 1, byStart, room), diffLine(lines[index - 1]));
    rows.push(element("p", { className: "cut" }, `Start of ${chunk}`), diffLine(lines[index]));
    start = index + 1;
  }
  return [...rows, ...diffRows(lines, start, lines.length, byStart, room)];
}

function passEntry(pass) {
  const { name, change, lines } = pass;
  const count = (sign) => showCount(lines.filter((line) => line[0] === sign).length);
  const counts = lines.length
    ? [
        element("span", { className: "more" }, `+${count("+")} `),
        element("span", { className: "bad" }, `−${count("-")}`),
      ]
    : [];
  const summary = element(
    "summary",
    {},
    element("b", {}, name),
    element("span", { className: "quiet" }, change),
    element("span", { className: "counts" }, ...counts),
  );
  const entry = element("details", {}, summary);
  const open = () => {
    const rows = lines.length
      ? passRows(pass)
      : [element("div", {}, "No op changed: the pass sets only what its summary says.")];
    entry.append(element("div", { className: "diff", tabIndex: 0 }, element("div", { className: "lines" }, ...rows)));
  };
  entry.addEventListener("toggle", open, { once: true });
  return entry;
}

function startPasses() {
  find("#passes").append(...data.passes.map(passEntry));
}
