// Puts the troubleshooting entries and lessons that match a query ahead of Sphinx's own results.
// tools/error_search.py collects their messages and phrases.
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

  // Below 1, so that an error's own text counts for more. A longer phrase says more.
  const stemmer = new Stemmer();
  const stems = (text) => words(text).map((word) => stemmer.stemWord(word));
  function likeness(asked, phrase) {
    const wanted = stems(phrase);
    return wanted.every((stem) => asked.has(stem)) ? 1 - 1 / (wanted.length + 1) : 0;
  }

  const search = Search._performSearch;
  Search._performSearch = (query, ...terms) => {
    const asked = new Set(stems(query));
    // Sphinx's form of a result. It shows the last one first.
    const found = entries
      .map(({ page, anchor, title, messages, phrases = [] }) => {
        const score = Math.max(
          ...messages.map((message) => overlap(query, message)),
          ...phrases.map((phrase) => likeness(asked, phrase)),
        );
        return [page, title, anchor ? `#${anchor}` : "", null, score, "", "title"];
      })
      .filter((result) => result[4] > 0)
      .sort((a, b) => b[4] - a[4])
      .reverse();
    // Otherwise every word of a pasted line would be marked all over the entry's page.
    if (found.length) localStorage.removeItem("sphinx_highlight_terms");
    const isNew = ([page, , anchor]) => !found.some((ours) => ours[0] === page && ours[2] === anchor);
    return [...search(query, ...terms).filter(isNew), ...found];
  };

  // With no result, Sphinx advises choosing more categories, and this site has none.
  const show = Search.query;
  Search.query = (query) => {
    show(query);
    if (Search.output.children.length) return;
    Search.status.innerHTML =
      "Nothing matches. Try fewer words, or the first error of the earliest rank. " +
      '<a href="troubleshooting.html">Troubleshooting</a> lists errors and symptoms by kind.';
  };
})();
