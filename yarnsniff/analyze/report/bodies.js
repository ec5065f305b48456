// The content of an opened call: the findings that cite it, and its request and response as trees.

const FIELDS_PER_PAGE = 100;
const OPEN_DEPTH = 3;
const MAX_CITED_FIELD_COUNT = 4;
// The fields in which daemons explain a failure.
const MESSAGE_FIELD = /^(diagnostics?|diagnostics_message|message|error|health_report|reason)$/i;

let cachedBlock = { id: null };

// A JSON.parse reviver that keeps all digits of a 64-bit integer.
const reviveLargeInteger = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) ? (context?.source ?? value) : value;

async function readCallRecord(row) {
  const id = calls.block[row];
  if (cachedBlock.id !== id) cachedBlock = { id, content: readBlock(id) };
  const { records, fragments } = await cachedBlock.content;
  const json = records[calls.line[row]].map((number) => fragments[number]).join("},{");
  const [details, request, response] = JSON.parse(json, reviveLargeInteger);
  return { ...details, request, response };
}

const isMessage = (value) => typeof value === "object" && value !== null;

// Returns the [name, value] pairs of a message, with one pair for each item of a repeated field.
const listFields = (message) =>
  Object.entries(message).flatMap(([name, value]) =>
    Array.isArray(value) ? value.map((item, index) => [`${name}[${index}]`, item]) : [[name, value]],
  );

// Returns the [path, value] pairs below `message` that show `finding`: its messages and its exit status.
// A message whose own id is that of another container or application is skipped.
function findCitedFields(message, finding, path = []) {
  const ownId = message.container_id ?? message.applicationId;
  const id = isMessage(ownId) && listStructuredIds(JSON.stringify(ownId)).at(-1);
  const expectedIds = message.container_id ? finding.containers : finding.applications;
  if (id && expectedIds.length && !expectedIds.includes(id)) return [];
  return listFields(message).flatMap(([name, value]) => {
    if (isMessage(value)) return findCitedFields(value, finding, [...path, name]);
    const isCited = name === "exit_status" ? value === finding.exit_status : value && MESSAGE_FIELD.test(name);
    return isCited ? [[[...path, name].join("."), String(value)]] : [];
  });
}

// Returns the nodes of `text`, with its first occurrence of `phrase` marked, or all of it if there is none.
function markText(text, phrase) {
  const index = phrase ? text.indexOf(phrase) : -1;
  if (index < 0) return [createHtml("mark", {}, text)];
  return [text.slice(0, index), createHtml("mark", {}, phrase), text.slice(index + phrase.length)];
}

function createCitation(finding, citedFields) {
  return createHtml(
    "div",
    { class: `wide citation ${finding.severity}` },
    "Evidence for ",
    createLink(`#${finding.id}`, finding.title),
    `: ${finding.summary}`,
    citedFields
      .toSorted((a, b) => a[1].length - b[1].length)
      .slice(0, MAX_CITED_FIELD_COUNT)
      .map(([path, value]) =>
        createHtml("pre", {}, createHtml("span", { class: "dim" }, `${path}: `), markText(value, finding.message)),
      ),
  );
}

// Scrolls each quoted field of `element` to its marked text.
function scrollToMarks(element) {
  for (const mark of element.querySelectorAll(".citation mark"))
    mark.parentNode.scrollTop += mark.getBoundingClientRect().top - mark.parentNode.getBoundingClientRect().top - 44;
}

async function createCallBody(row) {
  const findings = data.findings.filter((finding) => finding.evidence.includes(getRowId(row)));
  if (calls.block[row] === null) {
    const note = createHtml("div", { class: "wide dim" }, "The bodies are omitted to limit the size of this page.");
    return createHtml(
      "div",
      { class: "body" },
      findings.map((finding) => createCitation(finding, [])),
      note,
    );
  }
  const call = await readCallRecord(row);
  const citedFields = findings.map((finding) => findCitedFields(call, finding));
  const citedPaths = citedFields.flat().map(([path]) => path);
  const isNotice = calls.call_id[row] === null;
  const metadata = [
    call.protocol,
    !isNotice && `call #${calls.call_id[row]}`,
    `packet ${calls.packet[row]}`,
    getString("user", row),
    call.problem,
  ];
  const createDirection = (name) =>
    createHtml(
      "div",
      {},
      createHtml("b", {}, name),
      call[name] ? createFieldTree(call[name], [name], citedPaths) : createHtml("div", { class: "tree dim" }, "none"),
    );
  return createHtml(
    "div",
    { class: "body" },
    findings.map((finding, index) => createCitation(finding, citedFields[index])),
    createHtml("div", { class: "wide dim" }, metadata.filter(Boolean).join(" · ")),
    (call.exception || (call.error && !findings.length)) &&
      createHtml("pre", { class: "wide" }, [call.exception, call.error].filter(Boolean).join(": ")),
    !isNotice && ["request", "response"].map(createDirection),
  );
}

// Returns the tree of `message`, which is at `path` in the record. The fields in `citedPaths` are marked.
function createFieldTree(message, path, citedPaths) {
  const fields = listFields(message);
  const element = createHtml("div", { class: "tree" }, !fields.length && "{}");
  const appendFields = (start) => {
    const end = start + FIELDS_PER_PAGE;
    const moreButton = createHtml("button", { onclick: () => (moreButton.remove(), appendFields(end)) }, "More");
    const nodes = fields
      .slice(start, end)
      .map(([name, value]) => createFieldNode(value, [...path, name], citedPaths, fields.length < 30));
    element.append(...nodes, fields.length > end ? moreButton : "");
  };
  appendFields(0);
  return element;
}

function createFieldNode(value, path, citedPaths, hasFewSiblings) {
  const label = createHtml("span", { class: "name" }, path.at(-1));
  const isCited = citedPaths.some((citedPath) => `${citedPath}.`.startsWith(`${path.join(".")}.`));
  if (!isMessage(value)) {
    const text = value === "" ? '""' : String(value);
    return createHtml("div", {}, label, ": ", isCited ? createHtml("mark", {}, text) : text);
  }
  return createLazyDetails(
    {},
    createHtml("summary", {}, label),
    () => createFieldTree(value, path, citedPaths),
    isCited || (hasFewSiblings && path.length <= OPEN_DEPTH + 1),
  );
}
