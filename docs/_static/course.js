// What narrow screens need beyond course.css.
document.addEventListener("DOMContentLoaded", () => {
  // A link to a section loads no page, so the drawer would stay open over that section.
  for (const drawer of document.querySelectorAll("dialog[id$='sidebar-modal']")) {
    drawer.addEventListener("click", (event) => {
      if (event.target.closest("a[href]")) drawer.close();
    });
  }

  // Printed sentences wrap. The rows of a table keep their columns, and scroll.
  const hasColumns = (line = "") => /\S {2,}\S|[│─|]/.test(line);
  for (const block of document.querySelectorAll(":is(.highlight-none, .highlight-text) pre")) {
    const lines = block.textContent.split("\n");
    const parts = lines.map((line, n) => {
      // A table's widest row may have no gap of two spaces.
      const asLongAsARow = (other) => hasColumns(other) && other.length >= line.length;
      if (!line || [line, lines[n - 1], lines[n + 1]].some(asLongAsARow)) return line;
      const sentence = document.createElement("span");
      sentence.className = "sentence";
      sentence.style.setProperty("--indent", `${line.search(/\S|$/) + 2}ch`);
      sentence.textContent = line;
      return sentence;
    });
    block.replaceChildren(...parts.flatMap((part, n) => (n ? ["\n", part] : [part])));
  }

  // A name too long for the screen breaks between its words, as Distributed/Data/Parallel.
  const places = ".bd-article :is(h1, h2, h3, code.literal, .sig, .sphx-glr-thumbnail-title)";
  for (const place of document.querySelectorAll(places)) {
    const walker = document.createTreeWalker(place, NodeFilter.SHOW_TEXT);
    const texts = [];
    while (walker.nextNode()) texts.push(walker.currentNode);
    for (const text of texts.filter(({ data }) => /\S{20}/.test(data))) {
      const pieces = text.data.split(/(?<=[a-z])(?=[A-Z])|(?<=\w[._/=(,:])(?=\w)/);
      text.replaceWith(...pieces.flatMap((x, n) => (n ? [document.createElement("wbr"), x] : [x])));
    }
  }
});
