// What a small screen needs: text that wraps and tables that do not, a sign on what scrolls, and figures that enlarge.

const all = (selector) => document.querySelectorAll(selector);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

function wrap(element, wrapper) {
  element.replaceWith(wrapper);
  wrapper.append(element);
  return wrapper;
}

// Printed lines stay whole, so that columns keep under their headings. Only running text, such as a sample, may wrap.
for (const printed of all(".cell-output pre > code:not(:has(*))")) {
  const lines = printed.textContent.split("\n");
  const aligned = (line) => /[^\s.?!] {2}\S|\S {3,}\S|\t|[|│]/.test(line); // two spaces may end a sentence
  const wordy = (line) => line.replace(/\D/g, "").length < line.length / 10;
  const hasColumns = lines.some(aligned);
  const runsOn = (line) => !aligned(line) && (line.length > 120 || (!hasColumns && wordy(line)));
  const shown = (line) => (runsOn(line) ? make("span", { className: "running-text", textContent: line }) : line);
  printed.replaceChildren(...lines.flatMap((line) => ["\n", shown(line)]).slice(1));
}

// A sentence in a table makes the table scroll, rather than stand one word a line.
for (const cell of all("main td")) cell.style.minWidth = `${Math.min(cell.textContent.length / 4, 14)}em`;

for (const wide of all("main :is(div.sourceCode, pre:not(.sourceCode), table, math[display=block])")) {
  const frame = wrap(wide, make("div", { className: "scroller" }));
  const mark = () => {
    frame.classList.toggle("more-left", wide.scrollLeft > 1);
    frame.classList.toggle("more-right", wide.scrollLeft + wide.clientWidth < wide.scrollWidth - 1);
  };
  wide.addEventListener("scroll", mark);
  new ResizeObserver(mark).observe(wide);
}

const enlarged = document.body.appendChild(make("dialog", { id: "enlarged", onclick: () => enlarged.close() }));

function enlarge(figure) {
  // As large as the window allows, and on a phone at least as large as it was drawn, to be moved about with a finger.
  const fitted = Math.min(innerWidth - 48, ((innerHeight - 96) * figure.naturalWidth) / figure.naturalHeight);
  const width = Math.max(fitted, Math.min(figure.naturalWidth, 1200), figure.width * 1.25);
  const picture = make("img", { src: figure.src, alt: figure.alt, width });
  picture.classList.toggle("clear", figure.classList.contains("clear"));
  enlarged.replaceChildren(make("button", { textContent: "Close" }), picture);
  enlarged.showModal();
}

function isClear(figure) {
  const corner = new OffscreenCanvas(1, 1).getContext("2d");
  corner.drawImage(figure, 0, 0);
  return corner.getImageData(0, 0, 1, 1).data[3] === 0;
}

for (const figure of all("main img:not(a img)")) {
  const ariaLabel = `Enlarge: ${figure.alt || "figure"}`;
  wrap(figure, make("button", { className: "enlarge", ariaLabel, onclick: () => enlarge(figure) }));
  figure.decode().then(() => figure.classList.toggle("clear", isClear(figure)));
}
