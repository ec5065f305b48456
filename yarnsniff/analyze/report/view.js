// The state of the page, kept in the URL as `#target?name=value&...`. `target` is an element id.

// `open` and `closed` list the elements whose state is not their default. The target is open unless it is closed.
const VIEW_PARAMETERS = ["search", "failed", "slowest", "from", "to", "start", "apps", "cards", "open", "closed"];

function parseView(hash) {
  const [, target, query] = /^#?([^?]*)\??(.*)$/s.exec(hash);
  const parameters = new URLSearchParams(query);
  return { target, ...Object.fromEntries(VIEW_PARAMETERS.map((name) => [name, parameters.get(name) ?? ""])) };
}

function formatView({ target, ...parameters }) {
  const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));
  return `#${target}${query && "?"}${query.replaceAll("%2C", ",")}`;
}

let view = parseView(location.hash);

const parseIds = (text) => text.split(",").filter(Boolean);
const parseCount = (text) => Math.max(Number.parseInt(text) || 0, 0);
const isValidTime = (text) => text !== "" && Math.abs(text) < 1e11;
const getPeriod = () => ([view.from, view.to].every(isValidTime) ? [+view.from, +view.to] : null);

function isOpenInView(details) {
  if (parseIds(view.closed).includes(details.id)) return false;
  return details.id === view.target || parseIds(view.open).includes(details.id) || "defaultOpen" in details.dataset;
}

// Returns the parameters that make `target` the target. The previous target stays open.
function moveTarget(target, isOpen = true) {
  const previous = getElement(view.target);
  const wasOpened = previous instanceof HTMLDetailsElement && isOpenInView(previous);
  const open = new Set([...parseIds(view.open), ...(wasOpened ? [view.target] : [])]);
  const closed = new Set(parseIds(view.closed));
  open.delete(target);
  closed[isOpen ? "delete" : "add"](target);
  return { target, open: [...open].join(), closed: [...closed].join() };
}

// Applies `changes` as a new history entry or, with `replace`, to the current one.
function updateView(changes, { replace = false, reveal = false } = {}) {
  view = { ...view, ...changes };
  const hash = formatView(view);
  if (hash !== location.hash) history[replace ? "replaceState" : "pushState"](null, "", hash);
  renderView(reveal);
}

// Scrolls to `target` and focuses it. Back returns to the element `origin`.
function jumpTo(target, changes, origin) {
  if (origin) {
    view = { ...view, ...moveTarget(origin) };
    history.replaceState(null, "", formatView(view));
  }
  updateView({ ...moveTarget(target), ...changes }, { reveal: true });
}
