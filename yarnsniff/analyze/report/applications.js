// The list of applications: for each, its findings, its timeline and the phases of its attempts.

const APPLICATIONS_PER_PAGE = 30;
const MAX_EXPANDED_COUNT = 4;

const findingsByApplication = Map.groupBy(
  data.findings.flatMap((finding) => finding.applications.map((id) => ({ id, finding }))),
  ({ id }) => id,
);
const applications = data.applications.toSorted(
  (a, b) => findingsByApplication.has(b.id) - findingsByApplication.has(a.id) || a.first_time - b.first_time,
);
let listedApplicationsKey = null;

// Returns a bar of the phases of `attempt`, whose full width is `maxSeconds`, and their durations.
function createAttemptRow({ id, phases }, maxSeconds) {
  const formatPercentage = (seconds) => `${(Math.max(seconds, 0) / maxSeconds) * 100}%`;
  const bars = phases.map(({ name, start, end, is_complete: isComplete }) =>
    createSvg("rect", {
      class: `fill ${name} ${isComplete ? "" : "incomplete"}`,
      x: formatPercentage(start - phases[0].start),
      width: formatPercentage(end - start),
      height: 10,
    }),
  );
  const keys = phases.map(({ name, label, duration }) =>
    createLegendKey(name, [`${label} `, createHtml("b", {}, duration)]),
  );
  return createHtml(
    "div",
    { class: "attempt" },
    createHtml("b", { title: id ?? "" }, id ? `Attempt ${+id.split("_").at(-1)}` : "Attempt"),
    createSvg("svg", { height: 10, "aria-hidden": true }, bars),
    createHtml("div", { class: "legend" }, keys),
  );
}

function createApplicationBody(application) {
  const findingLinks = (findingsByApplication.get(application.id) ?? []).map(({ finding }) =>
    createLink(`#${finding.id}`, createLegendKey(finding.severity, finding.title)),
  );
  const maxSeconds = Math.max(0.001, ...application.attempts.map(({ phases }) => phases.at(-1).end - phases[0].start));
  const attemptRows = application.attempts.map((attempt) => createAttemptRow(attempt, maxSeconds));
  return createHtml(
    "div",
    { class: "body" },
    createHtml("div", { class: "links" }, findingLinks, createSearchLink(application.id, "Show calls")),
    drawOnResize(createHtml("div"), (width) => drawTimeline(application, width)),
    createHtml(
      "div",
      { class: "legend" },
      createLegendKey("requested", "requested"),
      createLegendKey("granted", "granted"),
      createLegendKey("localizing", "localizing"),
      createLegendKey("running", "launched"),
      createLegendKey("good", "exit 0"),
      createLegendKey("error", "failed"),
    ),
    createHtml("div", { class: "attempts" }, attemptRows),
  );
}

const getApplicationState = (application) => application.states.at(-1)?.[1] ?? "seen";

function describeApplication(application) {
  const containers = Object.values(application.containers);
  const failedCount = containers.filter((container) => container.failed).length;
  const counts =
    formatCount(containers.length, "container") + (failedCount ? `, ${formatNumber(failedCount)} failed` : "");
  return [application.user, application.queue, counts].filter(Boolean).join(" · ");
}

function createApplicationCard(application, isExpanded) {
  const state = getApplicationState(application);
  const head = createHtml(
    "span",
    { class: "head" },
    createHtml("span", { class: `badge ${state}` }, state),
    createHtml("b", {}, application.name),
    createHtml("span", { class: "mono dim" }, application.id),
    createHtml("span", {}, describeApplication(application)),
  );
  return createLazyDetails(
    { class: "application", id: application.id, ...(isExpanded && { "data-default-open": "" }) },
    createHtml("summary", {}, head),
    () => createApplicationBody(application),
  );
}

function findApplications(query) {
  const words = splitWords(query);
  return applications.filter((application) => {
    const { id, name, containers } = application;
    const fields = [id, name, getApplicationState(application), describeApplication(application)];
    const text = words.length ? [...fields, ...Object.keys(containers)].join(" ").toLowerCase() : "";
    return words.every((word) => text.includes(word));
  });
}

// Lists the matching applications up to the view's count, and any later one that the view opens.
function renderApplications() {
  const matches = findApplications(view.apps);
  const maxCount = parseCount(view.cards) || APPLICATIONS_PER_PAGE;
  const openIds = new Set([view.target, ...parseIds(view.open)]);
  const listed = matches.filter(({ id }, index) => index < maxCount || openIds.has(id));
  const key = [matches.length, ...listed.map(({ id }) => id)].join();
  if (key === listedApplicationsKey) return;
  listedApplicationsKey = key;
  const expanded = matches
    .filter(
      ({ pending_counts, containers }) =>
        matches.length === 1 || pending_counts.length || Object.keys(containers).length,
    )
    .slice(0, MAX_EXPANDED_COUNT);
  const showMore = () =>
    updateView({ ...moveTarget(matches[maxCount].id), cards: String(maxCount * 4) }, { reveal: true });
  const remainingCount = matches.length - listed.length;
  getElement("application-list").replaceChildren(
    ...listed.map((application) => createApplicationCard(application, expanded.includes(application))),
    remainingCount ? createHtml("button", { onclick: showMore }, `${formatNumber(remainingCount)} more`) : "",
    matches.length ? "" : createHtml("p", { class: "note" }, "No application."),
  );
}
