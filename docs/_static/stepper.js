// Step through a lesson's run. tools/stepper writes the data and the static figure.
"use strict";

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// What each rank holds, as a table. Returns a function that shows the state after some steps.
function holdings(parent, run) {
  const table = add(parent, "table");
  add(table, "caption", { textContent: run.holds });
  const head = add(table, "tr");
  add(head, "td");
  run.headings.forEach((textContent) => add(head, "th", { scope: "col", textContent }));
  const rows = run.before.map((cells, rank) => {
    const row = add(table, "tr");
    row.style.setProperty("--rank", run.colors[rank]);
    add(row, "th", { scope: "row", textContent: `rank ${rank}` });
    return cells.map(() => add(row, "td"));
  });
  const after = (count, rank) =>
    run.steps.slice(0, count).findLast((step) => step.rank === rank)?.cells ?? run.before[rank];

  return (count) =>
    rows.forEach((cells, rank) => {
      const before = after(Math.max(0, count - 1), rank);
      after(count, rank).forEach(([text, fill], i) => {
        cells[i].textContent = text;
        cells[i].style.setProperty("--fill", `${100 * fill}%`);
        cells[i].classList.toggle("changed", text !== before[i][0]);
      });
    });
}

// A lane of bars for each rank. Returns a function that marks the steps done so far.
function timeline(parent, run, onPick) {
  const scroller = add(parent, "div", { className: "stepper-chart", ariaHidden: "true" });
  scroller.tabIndex = -1; // The panel's keys scroll it.
  const chart = add(scroller, "div");
  const all = run.steps.flatMap((step) => step.bars);
  chart.style.setProperty("--columns", Math.max(...all.map((bar) => bar.end)));
  // No column is narrower than the labels need. If that doesn't fit, the chart scrolls.
  const letters = all.map((bar) => bar.label.length / (bar.end - bar.start));
  chart.style.setProperty("--letters", Math.max(...letters));
  const lanes = run.colors.map((color, rank) => {
    add(chart, "span", { textContent: `rank ${rank}` });
    const lane = add(chart, "div", { className: "stepper-lane" });
    lane.style.setProperty("--rank", color);
    return lane;
  });
  const bars = run.steps.map((step, i) =>
    step.bars.map(({ label, start, end, row, is_call }) => {
      const bar = add(lanes[step.rank], "div", {
        className: is_call ? "call" : "work",
        textContent: label,
        title: `Rank ${step.rank} ${step.text}.`,
        onclick: () => onPick(i + 1),
      });
      bar.style.gridArea = `${row + 1} / ${start + 1} / auto / ${end + 1}`;
      return bar;
    }),
  );
  add(parent, "div", { className: "stepper-key", textContent: run.key });

  return (count) => {
    bars.forEach((own, i) =>
      own.forEach((bar) => {
        bar.classList.toggle("future", i >= count);
        bar.classList.toggle("current", i === count - 1);
      }),
    );
    // Only sideways: scrollIntoView would also move the page from under the buttons.
    const bar = bars[Math.max(0, count - 1)][0].getBoundingClientRect();
    const left = chart.firstChild.getBoundingClientRect().right;
    const right = scroller.getBoundingClientRect().right;
    if (bar.left < left || bar.right > right) {
      scroller.scrollLeft += bar.left - left - Math.max(0, (right - left - bar.width) / 2);
    }
  };
}

function stepper(root) {
  const run = JSON.parse(root.dataset.run);
  const last = run.steps.length;
  const panel = Object.assign(document.createElement("div"), {
    className: "stepper-panel",
    tabIndex: 0,
    role: "group",
    ariaLabel: `${run.title}. The left and right arrow keys step through it.`,
  });
  const controls = add(panel, "div", { className: "stepper-controls" });
  const back = add(controls, "button", { type: "button", textContent: "Back" });
  const next = add(controls, "button", { type: "button", textContent: "Next" });
  const slider = add(controls, "input", { type: "range", max: last, ariaLabel: "Step" });
  const follow = add(controls, "select", { ariaLabel: "Whose steps to stop at" });
  add(follow, "option", { textContent: "All ranks" });
  run.colors.forEach((_, rank) => add(follow, "option", { textContent: `Rank ${rank}` }));
  const caption = add(panel, "p", { role: "status" });
  const showHoldings = holdings(panel, run);
  const showBars = timeline(panel, run, show);
  let done = 0;

  // The counts of steps that end with one of the followed rank's. Rank -1 is all of them.
  function stops() {
    const rank = follow.selectedIndex - 1;
    return run.steps.flatMap((step, i) => (rank < 0 || step.rank === rank ? [i + 1] : []));
  }

  function show(count) {
    slider.value = done = count;
    const step = run.steps[done - 1];
    caption.textContent = step
      ? `Step ${done} of ${last}: rank ${step.rank} ${step.text}.`
      : `Before the first of ${last} steps.`;
    back.ariaDisabled = done === 0;
    next.ariaDisabled = done >= stops().at(-1);
    showHoldings(done);
    showBars(done);
  }

  function followNext(by) {
    follow.selectedIndex = (follow.selectedIndex + by + follow.length) % follow.length;
    show(done);
  }

  back.onclick = () => show(stops().findLast((count) => count < done) ?? 0);
  next.onclick = () => show(stops().find((count) => count > done) ?? done);
  slider.oninput = () => show(slider.valueAsNumber);
  follow.onchange = () => show(done);
  const keys = {
    ArrowLeft: back.onclick,
    ArrowRight: next.onclick,
    ArrowUp: () => followNext(-1),
    ArrowDown: () => followNext(1),
    Home: () => show(0),
    End: () => show(last),
  };
  panel.onkeydown = (event) => {
    if (!keys[event.key] || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    event.stopPropagation(); // The theme can turn the page on an arrow key.
    keys[event.key]();
  };

  show(0);
  root.append(panel); // Last, so that any failure above leaves the static figure.
}

document.querySelectorAll(".stepper").forEach(stepper);
