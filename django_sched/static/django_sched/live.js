"use strict";
// Keeps a page current by fetching it again and swapping the parts marked `data-live`.
// The server draws everything, so nothing here builds HTML.
window.djangoSched = (() => {
  async function fetchPage(url, signal) {
    const response = await fetch(url, { signal, redirect: "error" });
    if (!response.ok) throw new Error(`${url} answered ${response.status}`);
    return new DOMParser().parseFromString(await response.text(), "text/html");
  }

  const drawn = new WeakMap();
  const controls = (part) => [...part.querySelectorAll("a, button, pre")];

  function swap(part, fresh) {
    if (drawn.get(part) === fresh.outerHTML) return;
    drawn.set(part, fresh.outerHTML);
    for (const name of part.getAttributeNames()) if (!fresh.hasAttribute(name)) part.removeAttribute(name);
    for (const { name, value } of fresh.attributes) part.setAttribute(name, value);
    if (part.dataset.live === "attributes") return;
    if (part.matches("pre")) return print(part, fresh.textContent);
    // Focus stays with the same link or button, never with whatever has taken its place.
    const target = (control) => control.getAttribute("href") ?? control.getAttribute("formaction");
    const focused = controls(part).find((control) => control === document.activeElement);
    const scrolls = [...part.querySelectorAll(".sched-scroll")].map((box) => [box.scrollLeft, box.scrollTop]);
    part.replaceChildren(...fresh.childNodes);
    part.querySelectorAll(".sched-scroll").forEach((box, n) => scrolls[n] && box.scrollTo(...scrolls[n]));
    part.dispatchEvent(new Event("sched:drawn", { bubbles: true }));
    if (focused) controls(part).find((control) => target(control) === target(focused))?.focus({ preventScroll: true });
  }

  function print(box, text) {
    const shown = box.textContent;
    if (text === shown) return;
    const following = box.scrollTop + box.clientHeight >= box.scrollHeight - 8;
    if (text.startsWith(shown)) box.append(text.slice(shown.length)); // keeps a selection
    else box.textContent = text;
    if (following) box.scrollTop = box.scrollHeight;
  }

  async function refresh() {
    const page = await fetchPage(location.href);
    const selection = getSelection();
    for (const part of document.querySelectorAll("[data-live]")) {
      const fresh = page.getElementById(part.id);
      const copying = !selection.isCollapsed && part.contains(selection.anchorNode);
      if (fresh && !(copying && page.querySelector("[data-refresh]"))) swap(part, fresh);
    }
  }

  async function watch(url) {
    const run = await (await fetch(url, { redirect: "error" })).json();
    if (run.state !== "running") return refresh();
    print(document.getElementById("sched-output"), run.output);
    const bar = document.querySelector(".sched-progress progress");
    if (run.total) Object.assign(bar, { max: run.total, value: run.done });
    bar.nextElementSibling.textContent = run.total ? `${run.done} / ${run.total}` : (run.done ?? "");
  }

  // One request at a time, so that an old answer never overwrites a newer one.
  let seconds = 0;
  async function tick() {
    const { refresh: every, watch: url } = document.querySelector("[data-refresh]")?.dataset ?? {};
    if (!every) return;
    try {
      if (document.hidden) {
        seconds = Infinity;
      } else if (++seconds >= Number(every)) {
        seconds = 0;
        await refresh();
      } else if (url) {
        await watch(url);
      }
    } catch (error) {
      console.debug("The page could not be refreshed, and will be tried again.", error);
    }
    setTimeout(tick, 1000);
  }
  setTimeout(tick, 1000);

  return { fetchPage, swap };
})();
