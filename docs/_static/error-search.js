// Puts the troubleshooting entries that match a query ahead of Sphinx's own results.
// tools/error_search.py collects their messages.
(() => {
  const entries = JSON.parse(document.getElementById("error-entries").textContent);
  // Ranks, sizes, times and punctuation differ from one job's error to the next.
  const words = (text) => text.toLowerCase().match(/\p{Letter}+/gu) ?? [];
  const spaced = (text) => ` ${words(text).join(" ")} `;

  // The number of characters that the two share, if one holds the other. In a message, "…" stands
  // for any text. One or two words of a longer message are more likely a topic than an error.
  function overlap(query, message) {
    const parts = message.split("…").map(spaced);
    if (parts.every((part) => spaced(query).includes(part))) return parts.join("").length;
    const quoted = words(query).length >= 3 && spaced(message).includes(spaced(query));
    return quoted ? spaced(query).length - 1 : 0;
  }

  const search = Search._performSearch;
  Search._performSearch = (query, ...terms) => {
    // Sphinx's form of a result. It shows the last one first.
    const found = entries
      .map(({ page, anchor, title, messages }) => {
        const score = Math.max(...messages.map((message) => overlap(query, message)));
        return [page, `Troubleshooting > ${title}`, `#${anchor}`, null, score, "", "title"];
      })
      .filter((result) => result[4] > 0)
      .sort((a, b) => a[4] - b[4]);
    // Otherwise every word of a pasted line would be marked all over the entry's page.
    if (found.length) localStorage.removeItem("sphinx_highlight_terms");
    const isNew = ([page, , anchor]) => !found.some((ours) => ours[0] === page && ours[2] === anchor);
    return [...search(query, ...terms).filter(isNew), ...found];
  };
})();
