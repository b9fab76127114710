// Pagefind's search, with the book's order of results. tools/book_site.py gives each page its part.

import * as pagefind from "../pagefind/pagefind.js";

const ORDER = [["Chapters", "How to"], ["Overview", "Reference"], ["Source"]];

// Pagefind drops hyphens, so "fine-tune" is "finetune" already. These are also typed as two words.
const COMPOUNDS = /\b(fine(?= +tun)|pre(?= +train)|held(?= +out)|data(?= +set)|check(?= +point)) +/gi;

export function createInstance(options) {
  const index = pagefind.createInstance({ ...options, excerptLength: 20, ranking: { pageLength: 0.3 } });

  async function search(typed, { filters }) {
    const words = typed.replace(COMPOUNDS, "$1");
    const found = await index.search(words, { filters });
    const within = (any) => index.search(words, { filters: { all: [filters, { part: { any } }] } });
    const groups = await Promise.all(ORDER.map(within));
    return { ...found, results: groups.flatMap((group) => group.results) };
  }

  return { ...index, search };
}
