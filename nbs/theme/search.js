// Pagefind's search window, with a button for it in the sidebar and in a phone's top bar.

// The window takes its results from pagefind.js in this folder.
window.PagefindComponents.configureInstance("default", { bundlePath: new URL(".", import.meta.url).pathname });

const add = (selector, place, html) => document.querySelector(selector).insertAdjacentHTML(place, html);
add(".sidebar-header", "afterend", `<pagefind-modal-trigger shortcut="/"></pagefind-modal-trigger>`);
add(".quarto-secondary-nav > div", "beforeend", `<pagefind-modal-trigger compact hide-shortcut></pagefind-modal-trigger>`);
add(
  "body",
  "beforeend",
  `<pagefind-modal>
    <pagefind-modal-header><pagefind-input></pagefind-input></pagefind-modal-header>
    <pagefind-modal-body>
      <pagefind-filter-dropdown filter="part" label="Search only in" single-select></pagefind-filter-dropdown>
      <pagefind-summary></pagefind-summary>
      <pagefind-results max-sub-results="2"></pagefind-results>
    </pagefind-modal-body>
  </pagefind-modal>`,
);
