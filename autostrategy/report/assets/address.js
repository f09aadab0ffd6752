// The address keeps the chosen rank and the section in sight, as in #rank=5&section=memory.

const SCROLL_PAUSE = 150; // milliseconds; browsers limit how often the address may change
let section = null;

const sections = () => [...document.querySelectorAll("section:not([hidden])")];

function writeAddress() {
  const address = `#rank=${chosen.rank}${section ? `&section=${section.id}` : ""}`;
  try {
    if (address !== location.hash) history.replaceState(null, "", address);
  } catch {
    // A sandboxed preview forbids this, and the page works without it.
  }
}

function readAddress() {
  const fields = new URLSearchParams(location.hash.slice(1));
  // The page's own links name only a section, as in #memory.
  section = sections().find(({ id }) => id === fields.get("section") || fields.get(id) === "") ?? null;
  const rank = fields.get("rank");
  if (rank && isRank(Number(rank))) choose(Number(rank));
  else if (rank) showRange(true);
  section?.scrollIntoView();
  if (location.hash) writeAddress();
}

// The last sections cannot reach the top of the window, so one stays the address's while its heading is in sight.
function followScrolling() {
  const edge = find("nav").getBoundingClientRect().bottom;
  const top = section?.getBoundingClientRect().top;
  if (section && top >= edge && top < innerHeight) return;
  section = scrollY ? (sections().find((each) => each.getBoundingClientRect().bottom > edge + 20) ?? null) : null;
  writeAddress();
}

function startAddress() {
  let timer;
  history.scrollRestoration = "manual";
  readAddress();
  followers.push(writeAddress);
  addEventListener("hashchange", readAddress);
  addEventListener("scroll", () => {
    clearTimeout(timer);
    timer = setTimeout(followScrolling, SCROLL_PAUSE);
  });
}
