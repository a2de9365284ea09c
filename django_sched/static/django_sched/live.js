"use strict";
// Keeps a page current: it is fetched again, and the parts marked `data-live` are patched to match.
// Nodes that stay are reused, so focus, selected text, ticked boxes and scroll positions stay too.
window.djangoSched = (() => {
  const TIMEOUT_MS = 15000;
  const SET_BY_THE_READER = new Set(["open", "tabindex"]);

  // Rejects with an error whose message is "login", "gone" or "down".
  async function fetchPage(url, signal) {
    const response = await fetch(url, {
      signal: AbortSignal.any([AbortSignal.timeout(TIMEOUT_MS), signal].filter(Boolean)),
      redirect: "manual",
      headers: { "X-Sched-Refresh": "1" },
    });
    if (response.type === "opaqueredirect") throw new Error("login");
    if (!response.ok) throw new Error([403, 404].includes(response.status) ? "gone" : "down");
    return new DOMParser().parseFromString(await response.text(), "text/html");
  }

  // Two nodes with one key are the same thing. A control is never reused for one that does something else.
  function key(node) {
    if (node.nodeType !== Node.ELEMENT_NODE) return node.nodeName;
    const owner = (node.matches("tr") && node.querySelector("a[href]")) || node;
    return [node.nodeName, ...["id", "href", "formaction", "name"].map((name) => owner.getAttribute(name))].join();
  }

  function patch(node, fresh) {
    if (node.nodeType !== Node.ELEMENT_NODE) {
      if (fresh.data.startsWith(node.data)) node.appendData(fresh.data.slice(node.length));
      else node.data = fresh.data;
      return;
    }
    if (node.matches("[name=_once]") || node.isEqualNode(fresh)) return;
    const following = node.matches("[data-follow]") && node.scrollTop + node.clientHeight >= node.scrollHeight - 8;
    for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (SET_BY_THE_READER.has(name) || value === node.getAttribute(name)) continue;
      if (value === null) node.removeAttribute(name);
      else node.setAttribute(name, value);
    }
    patchChildren(node, fresh);
    if (following) node.scrollTop = node.scrollHeight;
  }

  function patchChildren(parent, fresh) {
    const spare = new Map();
    for (const child of parent.childNodes) spare.set(key(child), [...(spare.get(key(child)) ?? []), child]);
    const pairs = [...fresh.childNodes].map((child) => [spare.get(key(child))?.shift(), child]);
    for (const child of [...spare.values()].flat()) child.remove();
    let next = parent.firstChild;
    for (const [kept, child] of pairs) {
      if (kept && kept === next) next = next.nextSibling;
      else parent.insertBefore(kept ?? child, next);
      if (kept) patch(kept, child);
    }
  }

  function update(parts, page) {
    const focused = document.activeElement;
    for (const part of parts) {
      const fresh = page.getElementById(part.id);
      if (fresh) patch(part, fresh);
    }
    if (focused !== document.activeElement) focused.focus({ preventScroll: true }); // its row has moved
    document.dispatchEvent(new Event("sched:updated"));
  }

  const banner = document.getElementById("sched-banner");

  function showStale(cause) {
    const note = document.getElementById("sched-stale");
    note.hidden = !cause;
    note.querySelector("time").textContent = banner.dataset.at;
    for (const line of note.querySelectorAll("[data-cause]")) line.hidden = line.dataset.cause !== cause;
  }

  // One request at a time, so that an old answer never overwrites a newer one.
  let timer, busy;
  async function refresh() {
    clearTimeout(timer);
    if (busy || document.hidden) return;
    busy = true;
    const began = performance.now();
    try {
      const page = await fetchPage(banner.dataset.url || location.href);
      if (!page.getElementById(banner.id)) throw new Error("gone");
      const token = page.querySelector("[name=csrfmiddlewaretoken]")?.value; // logging in again changes it
      if (token) document.querySelectorAll("[name=csrfmiddlewaretoken]").forEach((input) => (input.value = token));
      // A list with ticks holds still, or rows would leave the selection, and others slip into it.
      update(document.querySelectorAll("[data-live]:not(:has([name=_selected_action]:checked))"), page);
      showStale(null);
    } catch (error) {
      showStale(["login", "gone"].includes(error.message) ? error.message : "down");
    }
    busy = false;
    // A slow site is asked less often.
    timer = setTimeout(refresh, Math.max(banner.dataset.refresh * 1000, Math.min(performance.now() - began, 5000) * 3));
  }

  if (banner) {
    timer = setTimeout(refresh, banner.dataset.refresh * 1000);
    document.addEventListener("visibilitychange", refresh);
  }
  addEventListener("load", () => document.querySelectorAll("[data-follow]").forEach((box) => (box.scrollTop = box.scrollHeight)));

  return { fetchPage, update };
})();
