// Shared DOM, formatting and axis functions. Every string is added as a text node,
// so text from the wire cannot become markup.

const getElement = (id) => document.getElementById(id);
const formatNumber = (count) => count.toLocaleString("en");
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

function escapeUnprintable(text) {
  return text.replace(/[^\P{C}\n\t]/gu, (char) => `\\u${char.codePointAt(0).toString(16).padStart(4, "0")}`);
}

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat()) {
    if (child) element.append(typeof child === "string" ? escapeUnprintable(child) : child);
  }
  return element;
}

const createHtml = (tag, attributes = {}, ...children) =>
  populateElement(document.createElement(tag), attributes, children);
const createSvg = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const createLegendKey = (colorClass, label) => createHtml("span", { class: `key ${colorClass}` }, label);

const createLink = (href, ...children) => createHtml("a", { href }, ...children);
const createSearchLink = (search, label) => createLink(`#calls?${new URLSearchParams({ search })}`, label);

const contentLoaders = new WeakMap();

// Returns a <details> element that calls `createContent` when it is first opened.
function createLazyDetails(attributes, summary, createContent, open = false) {
  const details = createHtml("details", attributes, summary);
  let loading = null;
  const loadContent = () => (loading ??= (async () => details.append(await createContent()))());
  contentLoaders.set(details, loadContent);
  details.addEventListener("toggle", () => details.open && loadContent());
  setOpen(details, open);
  return details;
}

// Opens or closes `details`, and resolves when its content exists.
async function setOpen(details, open) {
  details.open = open;
  if (open) await contentLoaders.get(details)?.();
}

// Resolves to the text of the base64-encoded zlib data in the element `id`.
function decompressElement(id) {
  const text = atob(getElement(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let offset = 0; offset < text.length; offset++) bytes[offset] = text.charCodeAt(offset);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).text();
}

const data = JSON.parse(await decompressElement("data"));

// Formats `time` in the time zone of the machine that generated the page, which the findings also use.
function formatTime(time, includeMilliseconds = false) {
  return new Date(Math.round((time + data.utc_offset) * 1000)).toISOString().slice(11, includeMilliseconds ? 23 : 19);
}

function formatDuration(seconds) {
  if (seconds === null) return "-";
  if (seconds < 1) return `${+(seconds * 1000).toPrecision(3)} ms`;
  if (seconds < 120) return `${+seconds.toPrecision(3)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

// Shows `text` beside the viewport position (`x`, `y`).
function showTooltip(text, x, y) {
  const tooltip = getElement("tooltip");
  tooltip.textContent = escapeUnprintable(text);
  tooltip.hidden = false;
  tooltip.style.left = "0";
  tooltip.style.left = `${Math.max(0, Math.min(x + 14, innerWidth - tooltip.offsetWidth - 20))}px`;
  tooltip.style.top = `${Math.min(y + 14, innerHeight - tooltip.offsetHeight - 8)}px`;
}

const hideTooltip = () => void (getElement("tooltip").hidden = true);

// Returns event handlers that show the result of `getText(event)` beside the pointer.
const createTooltipHandlers = (getText) => ({
  onpointermove: (event) => showTooltip(getText(event), event.clientX, event.clientY),
  onpointerleave: hideTooltip,
});

// Returns the index that the key of `event` selects among `count` items, or undefined for any other key.
function getNextIndex(event, index, count) {
  const offsets = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -count, End: count };
  if (!(event.key in offsets) || event.altKey || event.metaKey) return undefined;
  event.preventDefault();
  return Math.min(Math.max(index + offsets[event.key], 0), count - 1);
}

const TICK_SECONDS = [0.01, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 10800, 21600];

// Returns the scale `x`, its inverse `getTimeAt`, and the grid lines and labels of a time axis.
function createTimeAxis(firstTime, lastTime, left, right, top, bottom) {
  const span = Math.max(lastTime - firstTime, 0.05);
  const x = (time) => left + ((time - firstTime) / span) * (right - left);
  const minInterval = (span * 85) / (right - left);
  const interval = TICK_SECONDS.find((seconds) => seconds >= minInterval) ?? Math.ceil(minInterval / 86400) * 86400;
  const formatTick = (time) =>
    interval < 86400
      ? formatTime(time, true).slice(0, interval < 0.1 ? 11 : interval < 1 ? 10 : 8)
      : new Date((time + data.utc_offset) * 1000).toISOString().slice(0, 10);
  const gridElements = [];
  for (
    let tickIndex = Math.ceil((firstTime + data.utc_offset) / interval);
    tickIndex * interval - data.utc_offset <= firstTime + span;
    tickIndex++
  ) {
    const time = tickIndex * interval - data.utc_offset;
    gridElements.push(createSvg("line", { class: "grid", x1: x(time), x2: x(time), y1: top, y2: bottom }));
    if (x(time) < right - 14) {
      gridElements.push(createSvg("text", { x: x(time), y: bottom + 16, "text-anchor": "middle" }, formatTick(time)));
    }
  }
  return { x, gridElements, getTimeAt: (position) => firstTime + ((position - left) / (right - left)) * span };
}

const drawings = new WeakMap();

// Returns `element`, which is filled with `draw(width)` whenever its width changes.
function drawOnResize(element, draw) {
  drawings.set(element, { draw, width: 0 });
  element.classList.add("drawing");
  new ResizeObserver(() => requestAnimationFrame(() => updateDrawing(element))).observe(element);
  return element;
}

function updateDrawing(element) {
  const drawing = drawings.get(element);
  if (!element.clientWidth || element.clientWidth === drawing.width) return;
  drawing.width = element.clientWidth;
  element.replaceChildren(...drawing.draw(drawing.width));
}
