// Searches the calls: the columns of the index, and the string values and ids in the bodies.

const SEARCHED_COLUMNS = ["method", "application", "client", "server", "user", "status", "summary"];
// An ApplicationIdProto as JSON, with the fields of the attempt id and the container id that may enclose it.
const STRUCTURED_ID = /\{"id":(\d+),"cluster_timestamp":(\d+)\}(?:,"attemptId":(\d+)\}(?:,"id":"?(\d+))?)?/g;
const CONTAINER_EPOCH_SHIFT = 40n;

const calls = data.calls;
const getString = (column, row) => calls.strings[calls[column][row]];
const splitWords = (text) => text.toLowerCase().split(/\s+/).filter(Boolean);
const applicationNames = new Map(data.applications.map(({ id, name }) => [id, name]));

// Returns the application, attempt and container ids in the text `json`, as Hadoop prints them.
function listStructuredIds(json) {
  const pad = (number, width) => String(number).padStart(width, "0");
  return [...json.matchAll(STRUCTURED_ID)].flatMap(([, number, clusterTime, attempt, container]) => {
    const application = `${clusterTime}_${pad(number, 4)}`;
    const ids = [`application_${application}`];
    if (attempt) ids.push(`appattempt_${application}_${pad(attempt, 6)}`);
    if (container) {
      const epoch = BigInt(container) >> CONTAINER_EPOCH_SHIFT;
      const sequence = pad(BigInt(container) - (epoch << CONTAINER_EPOCH_SHIFT), 6);
      ids.push(`container_${epoch ? `e${pad(epoch, 2)}_` : ""}${application}_${pad(attempt, 2)}_${sequence}`);
    }
    return ids;
  });
}

// Resolves to a block's distinct `fragments`, and to `records`: the fragment numbers of each line.
async function readBlock(id) {
  const fragments = (await decompressElement(`block-${id}`)).split("\n");
  return { records: JSON.parse(fragments[0]), fragments };
}

// Returns the searchable text of a fragment: no field names and no numbers.
function extractSearchText(fragment) {
  const ids = listStructuredIds(fragment);
  const values = fragment.replace(/"\w+":(?:[-\d.e]+|null|true|false)?/g, " ");
  return [values, ...ids, ...ids.map((id) => applicationNames.get(id))].join(" ").toLowerCase();
}

let searchIndex = null;

async function buildSearchIndex() {
  const blocks = [];
  for (let id = 0; getElement(`block-${id}`); id++) {
    const { records, fragments } = await readBlock(id);
    blocks.push({ records, texts: fragments.map((fragment, number) => (number ? extractSearchText(fragment) : "")) });
  }
  const strings = calls.strings.map((text) => `${text ?? ""} ${applicationNames.get(text) ?? ""}`.toLowerCase());
  return { blocks, strings };
}

// Resolves to a predicate on row numbers. The word `failed` also selects the rows of "Failed only".
async function createSearchPredicate(word) {
  const { blocks, strings } = await (searchIndex ??= buildSearchIndex());
  const escapedWord = JSON.stringify(word).slice(1, -1);
  const stringMatches = strings.map((text) => text.includes(word));
  const bodyMatches = blocks.map(({ records, texts }) => {
    const fragmentMatches = texts.map((text) => text.includes(escapedWord));
    return records.map((numbers) => numbers.some((number) => fragmentMatches[number]));
  });
  return (row) =>
    (word === "failed" && calls.failed[row]) ||
    SEARCHED_COLUMNS.some((column) => stringMatches[calls[column][row]]) ||
    bodyMatches[calls.block[row]]?.[calls.line[row]];
}
