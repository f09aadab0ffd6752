// The details of a cell, a bar or a place in a chart, for the mouse, a finger and the keyboard alike.

const ARROWS = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
  Home: [-Infinity, 0],
  End: [Infinity, 0],
};

// Beside a point of the window. The tip scrolls with the page, as no finger or key moves it away.
function showTip(lines, x, y) {
  const tip = find("#tip");
  tip.hidden = !lines;
  if (!lines) return;
  tip.textContent = lines.join("\n");
  const top = y + 16 + tip.offsetHeight < innerHeight ? y + 16 : y - tip.offsetHeight - 8;
  tip.style.left = `${scrollX + clamp(x + 12, 4, document.documentElement.clientWidth - tip.offsetWidth - 4)}px`;
  tip.style.top = `${scrollY + top}px`;
}

const hideTip = () => showTip(null);

function explain(target, linesAt) {
  const atPointer = (event) => showTip(linesAt(event), event.clientX, event.clientY);
  const atElement = (event) => {
    const { left, bottom } = event.target.getBoundingClientRect();
    showTip(linesAt(event), left, bottom - 8);
  };
  // A finger leaves as soon as it is lifted, so its tip opens with the click and stays.
  target.addEventListener("pointermove", (event) => event.pointerType !== "touch" && atPointer(event));
  target.addEventListener("pointerleave", (event) => event.pointerType !== "touch" && hideTip());
  target.addEventListener("click", (event) => (event.detail ? atPointer : atElement)(event));
  target.addEventListener("focusin", (event) => event.target.matches(":focus-visible") && atElement(event));
  target.addEventListener("focusout", hideTip);
}

// `move` gets how far across and down a key leads.
function onArrows(target, move) {
  target.addEventListener("keydown", (event) => {
    if (!(event.key in ARROWS) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    move(ARROWS[event.key]);
  });
}

function startTips() {
  addEventListener("pointerdown", hideTip);
  addEventListener("resize", hideTip);
  addEventListener("keydown", ({ key }) => key === "Escape" && hideTip());
}
