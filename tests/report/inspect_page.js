// Runs beside the frames of test_report_browser.py, and leaves what it saw as the body's text.

function luminance(colour) {
  const [r, g, b] = colour.match(/[\d.]+/g).map((value) => ((value / 255 + 0.055) / 1.055) ** 2.4);
  return 0.2126 * r + 0.7152 * g + 0.0722 * b;
}

function overlap(a, b) {
  const across = Math.min(a.right, b.right) - Math.max(a.left, b.left);
  return across > 1 && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2;
}

function inspect(frame) {
  const page = frame.contentDocument;
  const all = (selector, root = page) => [...root.querySelectorAll(selector)];
  const style = (element) => frame.contentWindow.getComputedStyle(element);
  const box = (element) => element.getBoundingClientRect();
  const plots = all("svg").filter((svg) => box(svg).width > 200);
  const labels = plots.flatMap((svg) => all("text", svg));
  const paper = luminance(style(page.body).backgroundColor);
  const inks = [
    ...all("p, td, th, dd, code, strong, figcaption").map((element) => style(element).color),
    ...labels.map((label) => style(label).fill),
  ].map(luminance);
  const ids = all("[id]").map((element) => element.id);
  const isClipped = (label) => {
    const [inner, outer] = [box(label), box(label.ownerSVGElement)];
    const spills = [outer.left - inner.left, inner.right - outer.right, inner.bottom - outer.bottom];
    return Math.max(...spills, outer.top - inner.top) > 1;
  };
  const collides = (label) =>
    all("text", label.ownerSVGElement).some((other) => other !== label && overlap(box(label), box(other)));
  return {
    plots: plots.map((svg) => svg.closest("figure").dataset.plot),
    outside: all("script, [src], [href]:not([href^='#'], [href^='data:'])").map((e) => e.outerHTML),
    brokenReferences: all("use").map((use) => use.getAttribute("href")).filter((id) => !ids.includes(id.slice(1))),
    repeatedIds: ids.length - new Set(ids).size,
    sidewaysScroll: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    clipped: labels.filter(isClipped).map((label) => label.textContent),
    overlapping: labels.filter(collides).map((label) => label.textContent),
    paperLuminance: paper,
    leastContrast: Math.min(...inks.map((ink) => (Math.max(ink, paper) + 0.05) / (Math.min(ink, paper) + 0.05))),
    smallestPlotTextPx: Math.min(
      ...labels.map((label) => parseFloat(style(label).fontSize) * label.ownerSVGElement.getScreenCTM().a),
    ),
  };
}

addEventListener("load", () => {
  document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(inspect));
});
