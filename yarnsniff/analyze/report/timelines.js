// The timeline of one application: its states, pending requests and containers.

const MAX_LANE_COUNT = 1500;
const LANE_HEIGHT = matchMedia("(pointer: coarse)").matches ? 24 : 16;
const EXIT_STATUS_INVALID = -1000; // the process never started
const TERMINAL_STATES = ["SUCCEEDED", "FAILED", "KILLED", "FINISHED", "ENDED"];

const getStartTime = (container) =>
  container.granted ??
  container.started ??
  container.localization_start ??
  container.running ??
  container.released ??
  container.exited;

// Returns the phases as [colorClass, startTime, endTime]. Without an exit or release, they end at `lastTime`.
function getPhases(container, lastTime) {
  const end = container.exited ?? container.released ?? lastTime;
  const start = container.started ?? container.localization_start ?? container.running;
  const neverRan = container.is_localization_incomplete || container.exit_status === EXIT_STATUS_INVALID;
  const launch = neverRan ? end : (container.localization_end ?? start);
  return [
    ["granted", container.granted, start ?? end],
    ["localizing", start, launch],
    ["running", launch, end],
  ].filter(([, startTime, endTime]) => startTime !== null && endTime > startTime);
}

function describeContainer(container) {
  const timestamps = {
    granted: container.granted,
    started: container.started,
    localizing: container.localization_start,
    localized: container.is_localization_incomplete ? null : container.localization_end,
    "reported by its node": container.running,
    released: container.released,
    [`exit status ${container.exit_status}`]: container.exited,
  };
  const events = Object.entries(timestamps)
    .filter(([, time]) => time !== null)
    .sort((a, b) => a[1] - b[1]);
  return [
    container.id,
    [container.resource, container.node].filter(Boolean).join(" on "),
    ...events.map(([label, time]) => `${formatTime(time, true)}  ${label}`),
    container.diagnostics,
  ]
    .filter(Boolean)
    .join("\n");
}

const itemDetails = new WeakMap();

// Returns an SVG group that can be selected by pointer or keyboard. `search` selects its calls, if given.
function createTimelineItem({ describe, search, className = "" }, ...children) {
  const item = createSvg("g", { class: `item ${className}`, ...createTooltipHandlers(describe) }, ...children);
  itemDetails.set(item, () => [describe(), search && "\n", search && createSearchLink(search, "Show its calls")]);
  return item;
}

// Makes the items of `svg` selectable, and returns the element that describes the selected one.
function createItemDescription(svg) {
  const description = createHtml("div", { class: "description", role: "status" });
  const items = [...svg.querySelectorAll(".item")];
  let selectedIndex = -1;
  const selectItem = (index) => {
    if (!items[index]) return;
    items[selectedIndex]?.classList.remove("selected");
    items[(selectedIndex = index)].classList.add("selected");
    description.replaceChildren();
    populateElement(description, {}, itemDetails.get(items[index])());
    hideTooltip();
  };
  svg.addEventListener("click", (event) => selectItem(items.indexOf(event.target.closest(".item"))));
  svg.addEventListener("keydown", (event) => {
    if (event.key === "Enter") description.querySelector("a")?.click();
    else selectItem(getNextIndex(event, selectedIndex, items.length));
  });
  return description;
}

const createRowLabel = (y, text) => createSvg("text", { x: 0, y }, text);

function drawStateRow(application, x, lastTime, y) {
  const bands = application.states.map(([time, state], index) => {
    const endTime = application.states[index + 1]?.[0] ?? lastTime;
    const width = Math.max(x(endTime) - x(time), 5);
    return createTimelineItem(
      { describe: () => `${formatTime(time, true)}  ${state}` },
      createSvg("rect", { class: `fill ${state}`, x: x(time), y, width, height: 16, rx: 2 }),
      width > state.length * 7.5 + 8 && createSvg("text", { class: "on-fill", x: x(time) + 5, y: y + 11.5 }, state),
    );
  });
  return [createRowLabel(y + 12, "state"), ...bands];
}

function drawRequestRow(application, x, lastTime, bottom) {
  const { pending_counts: pendingCounts, states } = application;
  const maxCount = pendingCounts.reduce((maximum, [, count]) => Math.max(maximum, count), 0);
  if (!maxCount) return [createRowLabel(bottom - 4, "no asks")];
  const end =
    states.find(([time, state]) => TERMINAL_STATES.includes(state) && time >= pendingCounts.at(-1)[0])?.[0] ?? lastTime;
  const outline = pendingCounts.map(([time, count]) => `H${x(time)}V${bottom - (count / maxCount) * 22}`).join("");
  // Describes the count under the pointer or, without `event`, the maximum.
  const describeRequests = (event) => {
    const position = event && event.clientX - event.target.ownerSVGElement.getBoundingClientRect().left;
    const [time, count] = event
      ? (pendingCounts.findLast(([time]) => x(time) <= position) ?? pendingCounts[0])
      : pendingCounts.find(([, count]) => count === maxCount);
    return `${formatTime(time, true)}  waiting for ${formatCount(count, "container")}`;
  };
  const closingPath = pendingCounts.at(-1)[1] ? `H${x(end)}V${bottom}` : "";
  return [
    createRowLabel(bottom - 4, `asks (${formatNumber(maxCount)})`),
    createTimelineItem(
      { describe: describeRequests },
      createSvg("path", {
        class: "area requested",
        d: `M${x(pendingCounts[0][0])},${bottom}${outline}${closingPath}z`,
      }),
    ),
  ];
}

function drawContainerLane(container, x, lastTime, y, height, width) {
  const thickness = Math.min(11, height * 0.7);
  const bars = getPhases(container, lastTime).map(([colorClass, startTime, endTime]) =>
    createSvg("rect", {
      class: `fill ${colorClass}`,
      x: x(startTime),
      y: y + (height - thickness) / 2,
      width: Math.max(x(endTime) - x(startTime), 1),
      height: thickness,
    }),
  );
  const end = container.exited ?? container.released;
  const colorClass = container.failed ? "error" : container.exit_status === 0 ? "good" : "other";
  const hasLabels = height >= 12;
  return createTimelineItem(
    { className: "lane", describe: () => describeContainer(container), search: container.id },
    createSvg("rect", { class: "surface", y, width, height }),
    hasLabels && createRowLabel(y + height / 2 + 4, container.id.split("_").slice(-2).join("_")),
    bars,
    end !== null &&
      createSvg("circle", {
        class: `fill ${colorClass} ${hasLabels ? "ringed" : ""}`,
        cx: x(end),
        cy: y + height / 2,
        r: hasLabels ? 5.5 : container.failed ? 3 : 1.5,
      }),
    hasLabels &&
      end !== null &&
      createSvg(
        "text",
        { x: x(end) + 9, y: y + height / 2 + 4 },
        container.exit_status === null ? "released" : `exit ${container.exit_status}`,
      ),
  );
}

function drawTimeline(application, width) {
  const containers = Object.values(application.containers);
  const visibleContainers = containers
    .toSorted((a, b) => b.failed - a.failed)
    .slice(0, MAX_LANE_COUNT)
    .sort((a, b) => getStartTime(a) - getStartTime(b));
  const laneHeight = visibleContainers.length <= 30 ? LANE_HEIGHT : Math.max(300 / visibleContainers.length, 0.5);
  const lanesTop = 72;
  const bottom = lanesTop + visibleContainers.length * laneHeight + 4;
  const { first_time: firstTime, last_time: lastTime } = application;
  const { x, gridElements } = createTimeAxis(firstTime, lastTime, 72, width - 64, 16, bottom);
  let nextLabelX = 0;
  const markers = application.markers.flatMap(([time, label]) => {
    const start = Math.min(x(time) - 2, width - label.length * 6);
    const hasLabel = start >= nextLabelX && (nextLabelX = start + label.length * 6 + 6);
    return [
      createSvg("line", { class: "guide", x1: x(time), x2: x(time), y1: 15, y2: bottom }),
      hasLabel && createSvg("text", { x: start, y: 12 }, label),
    ];
  });
  const svg = createSvg(
    "svg",
    {
      height: bottom + 20,
      tabindex: 0,
      role: "application",
      "aria-label": "Timeline. Arrow keys select a state or a container, and Enter lists a container's calls.",
    },
    gridElements,
    markers,
    drawStateRow(application, x, lastTime, 20),
    drawRequestRow(application, x, lastTime, 66),
    laneHeight < 12 && createRowLabel(lanesTop + 12, "containers"),
    visibleContainers.map((container, index) =>
      drawContainerLane(container, x, lastTime, lanesTop + index * laneHeight, laneHeight, width),
    ),
  );
  return [
    svg,
    createItemDescription(svg),
    containers.length > visibleContainers.length
      ? createHtml(
          "p",
          { class: "note" },
          `${formatNumber(visibleContainers.length)} of ${formatNumber(containers.length)} containers are shown, with priority for failed ones.`,
        )
      : "",
  ];
}
