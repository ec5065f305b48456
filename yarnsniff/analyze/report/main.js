// Renders the view, and connects the controls to it.

const NO_CALL_FILTERS = { search: "", failed: "", from: "", to: "", start: "" };
const TEXT_INPUTS = { search: getElement("call-search"), apps: getElement("application-search") };
const CHECKBOXES = { failed: getElement("failed-only"), slowest: getElement("slowest-first") };

let renderCount = 0;

// Changes the view so that its target is listed: clears the filters that hide it, and turns to its page.
async function includeTarget() {
  const { target } = view;
  const isTarget = ({ id }) => id === target;
  if (applications.some(isTarget) && !findApplications(view.apps).some(isTarget)) view.apps = "";
  const row = findRow(target);
  if (row < 0) return;
  const targetView = view;
  if (!(await selectRows()).includes(row)) Object.assign(targetView, NO_CALL_FILTERS);
  const index = (await selectRows()).indexOf(row);
  const offset = index - parseCount(targetView.start);
  if (offset < 0 || offset >= ROWS_PER_PAGE) targetView.start = String(index - (index % ROWS_PER_PAGE) || "");
}

function renderControls() {
  for (const [name, input] of Object.entries(TEXT_INPUTS)) if (input.value !== view[name]) input.value = view[name];
  for (const [name, input] of Object.entries(CHECKBOXES)) input.checked = Boolean(view[name]);
  const period = getPeriod()?.map((time) => formatTime(time, true));
  getElement("call-period").hidden = !period;
  getElement("call-period").textContent = period ? `${period.join(" – ")}  ✕` : "";
  for (const brush of document.querySelectorAll(".brush")) drawBrush(brush);
}

function revealTarget() {
  const target = getElement(view.target);
  if (!target) return scrollTo(0, 0);
  scrollToMarks(target);
  target.scrollIntoView();
  if (target.matches("section")) target.tabIndex = -1;
  (target.querySelector(":scope > summary") ?? target).focus({ preventScroll: true });
}

// Makes the page show `view`, unless a later call supersedes this one. `reveal` scrolls to the target.
async function renderView(reveal) {
  const renderId = ++renderCount;
  document.body.setAttribute("aria-busy", true);
  if (reveal) await includeTarget();
  renderControls();
  renderApplications();
  const rows = await selectRows();
  if (renderId !== renderCount) return;
  renderCalls(rows);
  await Promise.all([...document.querySelectorAll("details[id]")].map((each) => setOpen(each, isOpenInView(each))));
  if (renderId !== renderCount) return;
  document.querySelectorAll(".drawing").forEach(updateDrawing); // the layout must be final before scrolling
  if (reveal) {
    if (view.target) history.replaceState(null, "", formatView(view));
    revealTarget();
  }
  document.body.setAttribute("aria-busy", false);
}

// A changed filter or page may hide the target, so the section of the control becomes the target.
const changeCallList = (changes, options) => updateView({ ...moveTarget("calls"), start: "", ...changes }, options);

function turnPage(offset) {
  const start = String(Math.max(parseCount(view.start) + offset, 0) || "");
  changeCallList({ start });
}

function handleClick(event) {
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  const link = event.target.closest("a");
  const details = event.target.closest("summary")?.parentNode;
  if (link) {
    event.preventDefault();
    const { target, search } = parseView(link.getAttribute("href"));
    jumpTo(target, search ? { ...NO_CALL_FILTERS, search } : {}, link.closest("details[id], section")?.id);
  } else if (details?.id) {
    event.preventDefault();
    updateView(moveTarget(details.id, !details.open));
  }
}

for (const [name, input] of Object.entries(TEXT_INPUTS)) {
  let editedHash = null; // consecutive keystrokes share one history entry
  input.addEventListener("input", () => {
    const options = { replace: editedHash === location.hash };
    if (name === "search") changeCallList({ search: input.value }, options);
    else updateView({ ...moveTarget("applications"), apps: input.value, cards: "" }, options);
    editedHash = location.hash;
  });
}
for (const [name, input] of Object.entries(CHECKBOXES))
  input.addEventListener("input", () => changeCallList({ [name]: input.checked ? "1" : "" }));
getElement("previous").addEventListener("click", () => turnPage(-ROWS_PER_PAGE));
getElement("next").addEventListener("click", () => turnPage(ROWS_PER_PAGE));
getElement("call-period").addEventListener("click", () => changeCallList({ from: "", to: "" }, { reveal: true }));
document.addEventListener("click", handleClick);
addEventListener("popstate", () => {
  view = parseView(location.hash);
  renderView(true);
});

history.scrollRestoration = "manual";
if (data.time_series.buckets.length) {
  drawOnResize(getElement("rate"), drawRatePlot);
  drawOnResize(getElement("latency"), drawLatencyPlot);
} else {
  getElement("traffic").hidden = true;
}
await renderView(true);
