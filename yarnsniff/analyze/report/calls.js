// The list of calls and notices. Only one page of rows exists at a time.

const ROWS_PER_PAGE = 50;

const getRowId = (row) =>
  calls.call_id[row] === null ? `notice-${calls.packet[row]}` : `call-${calls.packet[row]}-${calls.call_id[row]}`;

// Returns the row whose element id is `id`, or -1.
function findRow(id) {
  const packet = +id.split("-")[1];
  return calls.packet.findIndex((each, row) => each === packet && getRowId(row) === id);
}

let cachedSelection = { key: null };
let listedRowsKey = null;

async function computeSelection({ search, failed, slowest }, period) {
  const { time, waited } = calls;
  const predicates = await Promise.all(splitWords(search).map(createSearchPredicate));
  if (failed) predicates.push((row) => calls.failed[row]);
  if (period) predicates.push((row) => period[0] <= time[row] && time[row] < period[1]);
  const rows = [...time.keys()].filter((row) => predicates.every((predicate) => predicate(row)));
  return rows.sort(slowest ? (a, b) => (waited[b] ?? -1) - (waited[a] ?? -1) : (a, b) => time[a] - time[b]);
}

// Resolves to the rows that the view's filters select, in the view's order.
function selectRows() {
  const key = JSON.stringify([view.search, view.failed, view.slowest, getPeriod()]);
  if (key !== cachedSelection.key) cachedSelection = { key, rows: computeSelection(view, getPeriod()) };
  return cachedSelection.rows;
}

function renderCalls(selectedRows) {
  const lastStart = Math.max(selectedRows.length - 1, 0);
  const start = Math.min(parseCount(view.start), lastStart);
  const rows = selectedRows.slice(start, start + ROWS_PER_PAGE);
  getElement("call-count").textContent = rows.length
    ? `${formatNumber(start + 1)} to ${formatNumber(start + rows.length)} of ${formatNumber(selectedRows.length)}`
    : "none";
  getElement("previous").disabled = start === 0;
  getElement("next").disabled = start + ROWS_PER_PAGE >= selectedRows.length;
  if (rows.join() === listedRowsKey) return;
  listedRowsKey = rows.join();
  getElement("call-list").replaceChildren(...rows.map(createCallRow));
}

function createCallRow(row) {
  const status = getString("status", row);
  const isLowerBound = status === "NO_RESPONSE";
  const seconds = isLowerBound ? calls.waited[row] || null : calls.waited[row];
  const text = [getString("application", row), getString("summary", row)].filter(Boolean).join("  ");
  const summary = createHtml(
    "summary",
    {},
    createHtml("span", { class: "dim" }, formatTime(calls.time[row], true)),
    createHtml("span", { class: "latency" }, isLowerBound && seconds && "> ", formatDuration(seconds)),
    createHtml("b", {}, getString("method", row) ?? (calls.call_id[row] === null ? "(connection)" : "?")),
    createHtml("span", { class: `status ${status}` }, status),
    createHtml("span", { class: "endpoints dim" }, `${getString("client", row)} > ${getString("server", row)}`),
    text && createHtml("span", { class: "call-summary" }, text),
  );
  const attributes = { class: calls.failed[row] ? "call failed" : "call", id: getRowId(row) };
  return createLazyDetails(attributes, summary, () => createCallBody(row));
}
