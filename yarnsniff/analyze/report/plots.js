// The plots of rate and latency.

const PLOT = { left: 52, top: 20, bottom: 116, height: 137 };

const brushScales = new WeakMap();

// Draws `brush` over `period`, which is [startTime, endTime]; by default, the period of the call list.
function drawBrush(brush, period = getPeriod()) {
  const [start, end] = period?.map(brushScales.get(brush)) ?? [0, 0];
  populateElement(brush, { x: start, width: Math.max(end - start, 0) }, []);
}

// Returns a plot with axes, a tooltip and a selectable period. `ticks` are [y, label] pairs, and
// `drawContent` receives the time scale.
function createPlot(label, width, ticks, drawContent, describeBucket) {
  const { interval, buckets } = data.time_series;
  const { left, top, bottom, height } = PLOT;
  const right = width - 8;
  const firstTime = Math.floor(data.first_time / interval) * interval;
  const slotCount = Math.floor((data.last_time - firstTime) / interval) + 1;
  const getSlotTime = (slot) => firstTime + slot * interval;
  const axis = createTimeAxis(firstTime, getSlotTime(slotCount), left, right, top, bottom);
  const brush = createSvg("rect", { class: "brush", y: top, height: bottom - top });
  brushScales.set(brush, axis.x);
  drawBrush(brush);

  // The selection is the slots from `anchor` to `cursor`. A slot is the period of one bucket, or of a gap.
  let [anchor, cursor, isDragging] = [0, 0, false];
  const getSelection = () => [Math.min(anchor, cursor), Math.max(anchor, cursor) + 1].map(getSlotTime);
  const listSelection = () => {
    const [from, to] = getSelection();
    jumpTo("calls", { from: String(from), to: String(to), start: "" }, "traffic");
  };
  const getEventSlot = (event) => {
    const time = axis.getTimeAt(event.clientX - brush.ownerSVGElement.getBoundingClientRect().left);
    return Math.min(Math.max(Math.floor((time - firstTime) / interval), 0), slotCount - 1);
  };
  const describeSlot = (slot) => {
    const bucket = buckets.find(({ time }) => time === getSlotTime(slot));
    return `${formatTime(getSlotTime(slot), interval < 1)}\n${bucket ? describeBucket(bucket) : "no calls"}`;
  };
  const showCursor = () => {
    const bounds = brush.ownerSVGElement.getBoundingClientRect();
    drawBrush(brush, getSelection());
    showTooltip(describeSlot(cursor), bounds.left + axis.x(getSlotTime(cursor)), bounds.top + bottom);
  };
  const cancelSelection = () => {
    isDragging = false;
    drawBrush(brush);
    hideTooltip();
  };
  const surface = createSvg("rect", {
    class: "surface",
    x: left,
    y: top,
    width: right - left,
    height: bottom - top,
    ...createTooltipHandlers((event) => {
      if (isDragging) {
        cursor = getEventSlot(event);
        drawBrush(brush, getSelection());
      }
      return describeSlot(getEventSlot(event));
    }),
    onpointerdown(event) {
      if (event.button) return;
      anchor = cursor = getEventSlot(event);
      isDragging = true;
      surface.setPointerCapture(event.pointerId);
    },
    // A tap also focuses the plot, which would take the focus back from the call list.
    onmousedown: (event) => event.preventDefault(),
    ontouchend: (event) => event.cancelable && event.preventDefault(),
    onpointerup(event) {
      if (!isDragging) return;
      cursor = getEventSlot(event);
      cancelSelection();
      listSelection();
    },
    onpointercancel: cancelSelection,
  });
  const onkeydown = (event) => {
    if (event.key === "Enter") return listSelection();
    if (event.key === "Escape") return cancelSelection();
    const slot = getNextIndex(event, cursor, slotCount);
    if (slot === undefined) return;
    cursor = slot;
    if (!event.shiftKey) anchor = cursor;
    showCursor();
  };
  const gridLines = ticks.flatMap(([y, label]) => [
    createSvg("line", { class: "grid", x1: left, x2: right, y1: y, y2: y }),
    createSvg("text", { x: left - 6, y: y + 3, "text-anchor": "end" }, label),
  ]);
  const plot = createSvg(
    "svg",
    {
      class: "plot",
      height,
      tabindex: 0,
      role: "application",
      "aria-label": `${label}. Arrow keys select a period, Shift extends it, and Enter lists its calls.`,
    },
    gridLines,
    axis.gridElements,
    drawContent(axis.x),
    surface,
    brush,
  );
  return populateElement(plot, { onkeydown, onblur: cancelSelection }, []);
}

function createFindingMarkers(x) {
  return data.findings
    .map((finding) =>
      createSvg(
        "a",
        {
          href: `#${finding.id}`,
          tabindex: -1,
          "aria-label": finding.title,
          ...createTooltipHandlers(() => `${formatTime(finding.time)}\n${finding.title}`),
        },
        createSvg("path", { class: `fill ringed ${finding.severity}`, d: `M${x(finding.time)},17l-6,-11h12z` }),
      ),
    )
    .reverse();
}

function drawRatePlot(width) {
  const { interval, buckets, methods } = data.time_series;
  const maxRate = Math.max(1, ...buckets.map((bucket) => bucket.calls)) / interval;
  const unit = 10 ** Math.floor(Math.log10(maxRate));
  const axisMax = [1, 2, 3, 4, 6, 8, 10].find((factor) => factor * unit >= maxRate) * unit;
  const y = (calls) => PLOT.bottom - (calls / interval / axisMax) * (PLOT.bottom - PLOT.top);
  const ticks = [0, 0.5, 1].map((fraction) => [y(fraction * axisMax * interval), formatNumber(fraction * axisMax)]);
  const getStackCounts = (bucket) => [
    ...bucket.method_counts,
    bucket.calls - bucket.method_counts.reduce((sum, count) => sum + count, 0),
  ];
  const names = [...methods, "others"];
  const getColorClass = (index) => (index < methods.length ? `c${index}` : "other");
  const drawBars = (x) =>
    buckets.flatMap((bucket) => {
      const column = { x: x(bucket.time), width: Math.max(x(bucket.time + interval) - x(bucket.time) - 1, 1) };
      let stackedCount = 0;
      const stack = getStackCounts(bucket).map(
        (count, index) =>
          count &&
          createSvg("rect", {
            class: `fill ${getColorClass(index)}`,
            ...column,
            y: y((stackedCount += count)),
            height: y(0) - y(count),
          }),
      );
      return [
        ...stack,
        bucket.failed && createSvg("rect", { class: "fill error", ...column, y: PLOT.bottom + 1, height: 3 }),
      ];
    });
  const describeBucket = (bucket) =>
    [
      `${formatCount(bucket.calls, "call")} in ${formatDuration(interval)}, ${formatCount(bucket.failed, "failure")}`,
      ...getStackCounts(bucket).flatMap((count, index) => (count ? [`${formatNumber(count)} ${names[index]}`] : [])),
    ].join("\n");
  return [
    createHtml(
      "figcaption",
      {},
      createHtml("b", {}, "Calls per second"),
      names.map((name, index) => createLegendKey(getColorClass(index), name)),
      createLegendKey("error", "failed"),
    ),
    createPlot("Calls per second", width, ticks, (x) => [...drawBars(x), ...createFindingMarkers(x)], describeBucket),
  ];
}

const PERCENTILE_COLORS = { max: "c3", p95: "c2", p50: "c0" };

function drawLatencyPlot(width) {
  const { interval } = data.time_series;
  const buckets = data.time_series.buckets.filter((bucket) => bucket.max !== null);
  const getExponent = (seconds) => Math.log10(Math.max(seconds, 1e-5));
  const minExponent = Math.floor(Math.min(-3, ...buckets.map((bucket) => getExponent(bucket.p50))));
  const maxExponent = Math.ceil(Math.max(-2, ...buckets.map((bucket) => getExponent(bucket.max))));
  const y = (seconds) =>
    PLOT.bottom - ((getExponent(seconds) - minExponent) / (maxExponent - minExponent)) * (PLOT.bottom - PLOT.top);
  const ticks = Array.from({ length: maxExponent - minExponent + 1 }, (_, index) => 10 ** (minExponent + index)).map(
    (seconds) => [y(seconds), formatDuration(seconds)],
  );
  // The line continues across a few empty buckets, and breaks at a longer gap.
  const isConnected = (index) => index && buckets[index].time - buckets[index - 1].time <= Math.max(4 * interval, 1.5);
  const drawLines = (x) =>
    Object.entries(PERCENTILE_COLORS).map(([name, colorClass]) =>
      createSvg("path", {
        class: `stroke ${colorClass}`,
        d: buckets
          .map(
            (bucket, index) => `${isConnected(index) ? "L" : "M"}${x(bucket.time + interval / 2)},${y(bucket[name])}h0`,
          )
          .join(""),
      }),
    );
  const describeBucket = (bucket) =>
    ["p50", "p95", "p99", "max"].map((name) => `${name} ${formatDuration(bucket[name])}`).join("\n");
  return [
    createHtml(
      "figcaption",
      {},
      createHtml("b", {}, "Latency"),
      Object.entries(PERCENTILE_COLORS)
        .reverse()
        .map(([name, colorClass]) => createLegendKey(colorClass, name)),
    ),
    createPlot("Latency", width, ticks, drawLines, describeBucket),
  ];
}
