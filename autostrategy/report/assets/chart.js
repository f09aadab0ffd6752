// A canvas over the time of one update. All charts show the same stretch of it.

const scheduleEnd = most(data.pipelines.map((pipeline) => pipeline.length));
const duration = Math.max(data.seconds ?? 0, scheduleEnd) || 1;
const stretch = { start: 0, end: duration };
const SHORTEST_STRETCH = duration / 2000;
const charts = [];
const [LEFT, RIGHT, AXIS] = [68, 52, 22]; // margins in pixels
const [PAPER_WIDTH, PAPER_DENSITY] = [680, 3];

// Without a cluster, times are shares of the whole.
const timeUnit = !cluster ? [duration / 100, "%"] : duration < 1 ? [1e-3, " ms"] : [1, " s"];
const showTime = (time) => (cluster ? showSeconds(time) : `${Number(((100 * time) / duration).toPrecision(3))}%`);

function ticks(low, high, count) {
  const rough = (high - low) / Math.max(count, 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / step);
  return range(Math.floor(high / step + 1e-9) - first + 1, first).map((index) =>
    Number((index * step).toPrecision(10)),
  );
}

function zoom(middle, length) {
  length = clamp(length, SHORTEST_STRETCH, duration);
  stretch.start = clamp(middle - length / 2, 0, duration - length);
  stretch.end = length < duration ? Math.min(stretch.start + length, duration) : duration;
  find("#earlier").disabled = stretch.start === 0;
  find("#later").disabled = stretch.end >= duration * (1 - 1e-9);
  find("#zoom-out").disabled = find("#zoom-all").disabled = length === duration;
  charts.forEach((chart) => chart.draw());
}

class Chart {
  // `paint(chart)` draws, `describe(time, y)` gives a tip's lines, and `pick(y)` answers a click.
  // `step(time, arrow)` gives the time and the y to which an arrow key leads.
  constructor(canvas, { height, paint, describe, pick, step }) {
    Object.assign(this, { canvas, height, paint, pen: canvas.getContext("2d") });
    canvas.style.height = `${height + AXIS}px`;
    explain(canvas, ({ offsetX: x, offsetY: y }) =>
      x >= LEFT && y < height ? describe(x <= this.right ? this.time(x) : null, y) : null,
    );
    this.listenForKeys(describe, step);
    this.listenForDrags(pick);
    new ResizeObserver(() => this.draw()).observe(canvas);
    charts.push(this);
    followers.push(() => this.draw());
  }

  x(time) {
    return LEFT + ((time - stretch.start) / (stretch.end - stretch.start)) * (this.right - LEFT);
  }

  time(x) {
    return stretch.start + clamp((x - LEFT) / (this.right - LEFT), 0, 1) * (stretch.end - stretch.start);
  }

  colour(name) {
    return (this.colours[name] ??= getComputedStyle(this.canvas).getPropertyValue(`--${name}`) || name);
  }

  box(colour, x, y, width, height) {
    this.pen.fillStyle = this.colour(colour);
    this.pen.fillRect(x, y, width, height);
  }

  text(colour, words, x, y, textAlign, weight = 400) {
    Object.assign(this.pen, {
      fillStyle: this.colour(colour),
      textAlign,
      font: `${weight} 11px system-ui, sans-serif`,
    });
    this.pen.fillText(words, x, y);
  }

  clipped(paint) {
    this.pen.save();
    this.pen.beginPath();
    this.pen.rect(LEFT, 0, this.right - LEFT, this.height);
    this.pen.clip();
    paint();
    this.pen.restore();
  }

  draw() {
    const { canvas, pen, height } = this;
    const isPrinting = document.documentElement.classList.contains("printing");
    const [width, density] = isPrinting ? [PAPER_WIDTH, PAPER_DENSITY] : [canvas.clientWidth, devicePixelRatio];
    Object.assign(this, { right: width - RIGHT, density, colours: {} });
    canvas.width = width * density;
    canvas.height = (height + AXIS) * density;
    pen.scale(density, density);
    pen.textBaseline = "middle";
    const [size, unit] = timeUnit;
    for (const tick of ticks(stretch.start / size, stretch.end / size, Math.max(3, (this.right - LEFT) / 90))) {
      this.box("muted", Math.round(this.x(tick * size)), height, 1, 4);
      this.text("muted", `${tick}${unit}`, this.x(tick * size), height + 14, "center");
    }
    this.paint(this);
  }

  listenForKeys(describe, step) {
    const { canvas } = this;
    const cursor = element("div", { className: "cursor", hidden: true });
    let time = 0;
    const move = (arrow) => {
      let y;
      [time, y] = step(clamp(time, stretch.start, stretch.end), arrow);
      if (time < stretch.start || time > stretch.end) zoom(time, stretch.end - stretch.start);
      const box = canvas.getBoundingClientRect();
      cursor.hidden = false;
      cursor.style.left = `${this.x(time)}px`;
      showTip(describe(time, y), box.left + this.x(time), box.top + y);
    };
    canvas.after(cursor);
    onArrows(canvas, move);
    canvas.addEventListener("focusin", () => canvas.matches(":focus-visible") && move([0, 0]));
    for (const kind of ["blur", "pointerdown"]) canvas.addEventListener(kind, () => (cursor.hidden = true));
  }

  listenForDrags(pick) {
    const { canvas } = this;
    const brush = element("div", { className: "brush", hidden: true });
    let from = null;
    canvas.after(brush);
    canvas.onpointerdown = (event) => {
      if (event.button !== 0) return;
      from = event.offsetX;
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = ({ offsetX }) => {
      if (from === null) return;
      const [a, b] = [from, offsetX].map((x) => clamp(x, LEFT, this.right));
      brush.hidden = false;
      Object.assign(brush.style, { left: `${Math.min(a, b)}px`, width: `${Math.abs(a - b)}px` });
    };
    canvas.onpointerup = ({ offsetX, offsetY }) => {
      if (from === null) return;
      const [a, b] = [this.time(from), this.time(offsetX)];
      if (Math.abs(offsetX - from) > 5 && a !== b) zoom((a + b) / 2, Math.abs(a - b));
      else if (offsetY < this.height) pick?.(offsetY);
    };
    canvas.onlostpointercapture = () => {
      from = null;
      brush.hidden = true;
    };
  }
}

// A canvas is printed as the picture that it holds, so it is drawn anew in the paper's width and colours.
function startPrinting() {
  for (const kind of ["beforeprint", "afterprint"]) {
    addEventListener(kind, () => {
      document.documentElement.classList.toggle("printing", kind === "beforeprint");
      charts.forEach((chart) => chart.draw());
    });
  }
}

function startZooming() {
  const moves = {
    earlier: [-0.5, 1],
    later: [0.5, 1],
    "zoom-in": [0, 0.5],
    "zoom-out": [0, 2],
    "zoom-all": [0, Infinity],
  };
  for (const [id, [shift, factor]] of Object.entries(moves)) {
    find(`#${id}`).onclick = () => {
      const length = stretch.end - stretch.start;
      zoom(stretch.start + (0.5 + shift) * length, factor * length);
    };
  }
  matchMedia("(prefers-color-scheme: dark)").onchange = () => charts.forEach((chart) => chart.draw());
  zoom(duration / 2, duration);
}
