// What tests/test_site.py measures in a page. Each check gives its faults, in words.
(() => {
  const all = (selector) => [...document.querySelectorAll(selector)].filter((each) => each.checkVisibility());
  const brief = (node) => `${node.nodeName} "${(node.alt ?? node.textContent).trim().slice(0, 40)}"`;
  const line = (element) => (element ? [...line(element.parentElement), element] : []);

  function canvas(width = 1, height = 1) {
    return new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  }

  const dot = canvas();
  // The colour that results from these [colour, opacity] layers, the lowest first.
  function paint(layers) {
    for (const [fillStyle, globalAlpha] of [["white", 1], ...layers]) {
      Object.assign(dot, { fillStyle, globalAlpha }).fillRect(0, 0, 1, 1);
    }
    return [...dot.getImageData(0, 0, 1, 1).data.slice(0, 3)];
  }

  function behind(element) {
    let opacity = 1;
    return line(element).map(getComputedStyle).map((style) => [style.backgroundColor, (opacity *= style.opacity)]);
  }

  // WCAG 2's ratio. Level AA asks for 4.5.
  function ratio(...colours) {
    const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    const luminance = (rgb) => [0.2126, 0.7152, 0.0722].reduce((sum, share, i) => sum + share * linear(rgb[i] / 255), 0);
    const [one, other] = colours.map((rgb) => luminance(rgb) + 0.05);
    return Math.max(one / other, other / one);
  }

  function* texts(root) {
    const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) yield walker.currentNode;
  }

  function contrast() {
    const words = /[^\s━●]/; // those two are the keys of a chart's legend
    const written = [...texts(document.body)].filter((text) => words.test(text.data)).map((text) => text.parentElement);
    return [...new Set(written)].flatMap((element) => {
      const seen = element.checkVisibility({ opacityProperty: true, visibilityProperty: true });
      const forScreenReaders = element.offsetWidth <= 1;
      if (!seen || forScreenReaders || element.closest(":disabled, [aria-disabled=true]")) return [];
      const layers = behind(element);
      const found = ratio(paint(layers), paint([...layers, [getComputedStyle(element).color, layers.at(-1)[1]]]));
      return found < 4.5 ? [`${brief(element)} has contrast ${found.toFixed(1)}`] : [];
    });
  }

  // A figure with no background of its own has its words and lines in its commonest solid grey.
  function figureContrast() {
    return all("main img").flatMap((figure) => {
      const drawn = canvas(figure.naturalWidth, figure.naturalHeight);
      drawn.filter = getComputedStyle(figure).filter;
      drawn.drawImage(figure, 0, 0);
      const { data } = drawn.getImageData(0, 0, figure.naturalWidth, figure.naturalHeight);
      const greys = Array(256).fill(0);
      for (let at = 0; at < data.length; at += 4) {
        if (data[at + 3] > 200 && Math.abs(data[at] - data[at + 2]) < 3) greys[data[at]]++;
      }
      const ink = Array(3).fill(greys.indexOf(Math.max(...greys)));
      const found = ratio(ink, paint(behind(figure)));
      return data[3] === 0 && found < 4.5 ? [`${brief(figure)} has contrast ${found.toFixed(1)}`] : [];
    });
  }

  // A printed line that has columns must lie on one line of the screen.
  function wrappedTables() {
    return all(".cell-output pre > code").flatMap((printed) =>
      [...texts(printed)].flatMap((text) =>
        [...text.data.matchAll(/\S.*[^\s.?!] {2,}\S.*/g)].flatMap(({ 0: row, index }) => {
          const range = new Range();
          range.setStart(text, index);
          range.setEnd(text, index + row.length);
          const height = range.getBoundingClientRect().height;
          return height > 2 * parseFloat(getComputedStyle(printed).fontSize) ? [`"${row}" wraps`] : [];
        }),
      ),
    );
  }

  function sideways() {
    const { scrollWidth, clientWidth } = document.documentElement;
    return scrollWidth > clientWidth ? [`the page is ${scrollWidth} px wide`] : [];
  }

  const drawnAgain = () => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));

  // Whatever has more to its right shows an arrow there, until it is scrolled to its end.
  async function unmarkedScrolling() {
    const scrolls = (each) => each.scrollWidth > each.clientWidth + 1 && getComputedStyle(each).overflowX !== "visible";
    const marked = (each) => getComputedStyle(each.parentElement, "::after").content.includes("›");
    await drawnAgain();
    const wide = all("main, main *").filter(scrolls);
    const faults = wide.filter((each) => !marked(each)).map((each) => `${brief(each)} scrolls, with no sign`);
    for (const each of wide) each.scrollLeft = each.scrollWidth;
    await drawnAgain();
    return [...faults, ...wide.filter(marked).map((each) => `${brief(each)} has a sign, and no more to show`)];
  }

  // Opens all that is folded, and waits for the figures.
  async function unfold() {
    for (const folded of document.querySelectorAll("details")) folded.open = true;
    for (const folded of document.querySelectorAll(".sidebar-section")) folded.classList.add("show");
    await Promise.all([...document.images].map((figure) => figure.decode()));
    await drawnAgain();
  }

  window.checks = { contrast, figureContrast, wrappedTables, sideways, unmarkedScrolling, unfold };
})();
